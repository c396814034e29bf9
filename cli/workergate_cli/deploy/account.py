"""These are the things in a Vast account, and the rule for which of them a file has made.

Nothing is stored on the user's machine. A template's name marks it as a file's, and a worker group
and an endpoint are the file's if they run such a template.
"""

from dataclasses import dataclass, field

from msgspec import Struct

from workergate_cli.deploy.file import EndpointFile
from workergate_cli.deploy.flags import variables_in
from workergate_cli.deploy.release import Fields, is_template_of, scaling_of
from workergate_cli.deploy.secrets import secrets_in


class Template(Struct):
    id: int
    hash_id: str
    name: str | None = None
    creator_id: int | None = None
    image: str | None = None
    tag: str | None = None
    env: str | None = None
    private: bool | None = None


class Group(Struct):
    id: int
    endpoint_id: int | None = None
    template_id: int | None = None
    template_hash: str | None = None
    max_workers: float | None = None
    cold_workers: float | None = None
    min_load: float | None = None
    target_util: float | None = None
    cold_mult: float | None = None

    def runs(self, template: Template) -> bool:
        """An edit in Vast's console changes a template's hash, so its id counts too."""
        return self.template_hash == template.hash_id or self.template_id == template.id


class Worker(Struct):
    id: int
    status: str | None = None
    gpu_name: str | None = None
    cur_load: float | None = None
    measured_perf: float | None = None
    started_at: float | None = None

    @property
    def state(self) -> str:
        state = (self.status or "unknown").lower()
        return "ready" if state == "idle" else state


@dataclass(frozen=True)
class Account:
    templates: list[Template] = field(repr=False)
    endpoints: list[Fields] = field(repr=False)
    groups: list[Group]

    @property
    def secrets(self) -> set[str]:
        """Workers of an earlier version may still log its secrets."""
        return set[str]().union(
            *(secrets_in(variables_in(each.env or "")) for each in self.templates)
        )

    def templates_of(self, name: str) -> list[Template]:
        return [each for each in self.templates if is_template_of(name, each.name or "")]

    def endpoints_named(self, name: str) -> list[Fields]:
        return [each for each in self.endpoints if each.get("endpoint_name") == name]

    def groups_in(self, endpoint: Fields) -> list[Group]:
        return [group for group in self.groups if group.endpoint_id == endpoint["id"]]

    def own_groups(self, endpoint: Fields) -> list[Group]:
        templates = self.templates_of(endpoint["endpoint_name"])
        return [group for group in self.groups_in(endpoint) if any(map(group.runs, templates))]

    def template_in_use(self, endpoint: Fields) -> Template | None:
        groups, templates = self.own_groups(endpoint), self.templates_of(endpoint["endpoint_name"])
        return next((each for each in templates if groups and groups[0].runs(each)), None)

    def is_made_by(self, file: EndpointFile, endpoint: Fields) -> bool:
        if self.groups_in(endpoint):
            return bool(self.own_groups(endpoint))
        # A deploy that was cut short leaves its template, and an endpoint with the file's numbers.
        return bool(self.templates_of(file.name)) and not differences(endpoint, scaling_of(file))


def differences(found: Fields, wanted: Fields) -> Fields:
    """Return the found values that are not as wanted. Vast does not list every field."""
    return {name: found[name] for name in wanted if found.get(name, wanted[name]) != wanted[name]}

"""These rules say what a deploy has to change, and put that into words."""

import re
from dataclasses import dataclass, field

import msgspec

from workergate.errors import SetupError
from workergate_cli.deploy.account import Account, Group, Template, differences
from workergate_cli.deploy.file import EndpointFile
from workergate_cli.deploy.flags import variables_in
from workergate_cli.deploy.release import GROUP_SCALING, Fields, Release, scaling_of

_COMPARED = ("name", "image", "tag", "env", "private")


@dataclass(frozen=True)
class Plan:
    """The template, the endpoint and the group are None if they have yet to be created."""

    file: EndpointFile = field(repr=False)
    release: Release
    template: Template | None = field(repr=False)
    endpoint: Fields | None = field(repr=False)
    group: Group | None
    running: Template | None = field(repr=False)

    @property
    def endpoint_fields(self) -> Fields:
        return scaling_of(self.file) | {"endpoint_name": self.file.name, "endpoint_state": "active"}

    @property
    def group_fields(self) -> Fields:
        """These lack the template and the endpoint's id, which may not exist yet."""
        memory = re.search(r"\bgpu_ram[>=]+(\d+)", self.release.search)
        return {name: getattr(self.file, name) for name in GROUP_SCALING} | {
            "endpoint_name": self.file.name,
            "search_params": self.release.search,
            "test_workers": 1,  # By default, Vast rents three to measure a new group.
            **({"gpu_ram": int(memory[1])} if memory else {}),
        }

    @property
    def old_scaling(self) -> Fields:
        """The group counts too, because a deploy that was cut short may have changed only that."""
        wanted = self.endpoint_fields
        of_group = differences(_listed(self.group), wanted) if self.group else {}
        return of_group | differences(self.endpoint or {}, wanted)

    @property
    def starts_workers(self) -> bool:
        return not (self.template and self.group) or (
            self.group.template_hash != self.template.hash_id
        )

    @property
    def changes_anything(self) -> bool:
        return self.starts_workers or bool(self.old_scaling)


def make_plan(file: EndpointFile, release: Release, account: Account) -> Plan:
    endpoints = account.endpoints_named(file.name)
    for each in endpoints:
        if not account.is_made_by(file, each):
            raise SetupError(
                f"the account has an endpoint named {file.name} ({each['id']}) that this file did "
                "not make; choose another name, or delete that endpoint in Vast's console"
            )
    groups = [group for each in endpoints for group in account.own_groups(each)]
    if len(endpoints) > 1 or len(groups) > 1:
        raise SetupError(
            f"the endpoint {file.name} or its worker group exists twice; delete one of them in "
            "Vast's console, or run `workergate undeploy`"
        )
    endpoint = endpoints[0] if endpoints else None
    running = account.template_in_use(endpoint) if endpoint else None
    candidates = filter(None, (running, *account.templates_of(file.name)))
    template = next((each for each in candidates if _matches(each, release)), None)
    return Plan(file, release, template, endpoint, groups[0] if groups else None, running)


def _matches(template: Template, release: Release) -> bool:
    return not differences(_listed(template), {name: release.template[name] for name in _COMPARED})


def _listed(item: Template | Group) -> Fields:
    return {k: v for k, v in msgspec.structs.asdict(item).items() if v is not None}


def version_of(template: Template | None) -> str:
    return variables_in(template.env or "").get("DEPLOYED_VERSION", "") if template else ""


def describe(plan: Plan) -> list[str]:
    """Return the plan's lines. They name the variables, and never give their values."""
    name, wanted = plan.file.name, plan.release.template
    if not plan.changes_anything:
        return [f"The endpoint {name} already matches the file: {plan.release.version}"]
    rows = {
        "version": _with_old(plan.release.version, version_of(plan.running)),
        "image": f"{wanted['image']}:{wanted['tag']}",
        "login": wanted["docker_login_repo"],
        "env": _variable_changes(plan),
        "gpus": plan.release.search,
        "disk_gb": str(plan.file.disk_gb),
    }
    for key, value in plan.endpoint_fields.items():
        if key in plan.old_scaling or key in GROUP_SCALING:
            rows[key] = _with_old(value, plan.old_scaling.get(key, value))
    if not plan.group:
        heading = f"Create the endpoint {name}, with a private template and a worker group:"
    elif plan.starts_workers:
        heading = f"Move the workers of {name} to another template, in a rolling update:"
    else:
        heading = f"Change how {name} scales. Its workers keep running:"
    idle = plan.file.min_load or plan.file.cold_workers or plan.file.min_cold_load
    return [
        heading,
        *(f"  {key:19} {text}" for key, text in rows.items() if text),
        f"Vast may rent up to {plan.file.max_workers} of these machines at your cost, and "
        + (
            "keeps some while the endpoint is idle." if idle else "none while the endpoint is idle."
        ),
    ]


def _with_old(new: object, old: object) -> str:
    def text(value: object) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value)

    return text(new) if old in (new, "") else f"{text(new)} (was {text(old)})"


def _variable_changes(plan: Plan) -> str:
    new = variables_in(plan.release.template["env"])
    old = variables_in(plan.running.env) if plan.running and plan.running.env else new

    def change(name: str) -> str:
        if old.get(name) == new.get(name):
            return name
        return f"{name} ({'new' if name not in old else 'changed' if name in new else 'removed'})"

    return ", ".join(map(change, sorted((old | new).keys() - {"DEPLOYED_VERSION"})))

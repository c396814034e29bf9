"""This module finds what a file has made, and removes it."""

from dataclasses import dataclass

from workergate.vast.client import ControlPlaneError
from workergate_cli.deploy.account import Account
from workergate_cli.deploy.api import Vast
from workergate_cli.deploy.file import EndpointFile


@dataclass(frozen=True)
class Removal:
    endpoints: list[int]
    groups: list[int]  # These are in an endpoint that stays. The others go with their endpoint.
    templates: list[int]
    kept: list[str]  # These sentences say what stays, and why.

    def describe(self, name: str) -> list[str]:
        return [
            *(
                f"Delete the endpoint {name} ({id}) and destroy its workers."
                for id in self.endpoints
            ),
            *(f"Delete the worker group {id} and destroy its workers." for id in self.groups),
            *(f"Delete the template {id}." for id in self.templates),
            *self.kept,
        ]


def plan_removal(file: EndpointFile, account: Account) -> Removal:
    removal, staying = Removal([], [], [], []), list(account.groups)
    for endpoint in account.endpoints_named(file.name):
        own, keep = (
            account.own_groups(endpoint),
            f"Keep the endpoint {file.name} ({endpoint['id']})",
        )
        staying = [group for group in staying if group not in own]
        if not account.is_made_by(file, endpoint):
            removal.kept.append(f"{keep}, which this file did not make.")
        elif own == account.groups_in(endpoint):
            removal.endpoints.append(endpoint["id"])
        else:
            removal.groups.extend(group.id for group in own)
            removal.kept.append(f"{keep}, which has a worker group that this file did not make.")
    for template in account.templates_of(file.name):
        if any(group.runs(template) for group in staying):
            removal.kept.append(f"Keep the template {template.id}, which another group runs.")
        else:
            removal.templates.append(template.id)
    return removal


async def remove(vast: Vast, removal: Removal) -> list[str]:
    """Return what may still cost money. The templates go last, because they mark the rest."""
    paths = [f"endptjobs/{id}/" for id in removal.endpoints]
    paths += [f"workergroups/{id}/" for id in removal.groups]
    problems = []
    try:
        for path in paths:
            reply = await vast.console("DELETE", path)
            problems += [
                f"Vast failed to destroy worker {id}" for id in reply.get("failed_workers") or ()
            ]
        for id in removal.templates:
            await vast.console("DELETE", "template/", {"template_id": id})
    except ControlPlaneError as error:
        problems.append(f"{error}; run the same command again")
    return problems

"""This module carries out a plan, in an order that a later run can take up at any point."""

import asyncio
from typing import Any

from workergate.errors import SetupError
from workergate.vast.client import ControlPlaneError
from workergate_cli.deploy.account import Template
from workergate_cli.deploy.api import Vast, read_field
from workergate_cli.deploy.plan import Plan, make_plan
from workergate_cli.deploy.release import Fields

_LOOKS_AFTER_S = (0.2, 1, 3)


async def apply(vast: Vast, plan: Plan) -> None:
    """The template comes first, because it marks the rest as the file's."""
    template = plan.template or await _create_template(vast, plan)
    endpoint_id: int = plan.endpoint["id"] if plan.endpoint else await _create_endpoint(vast, plan)
    group = plan.group_fields | {
        "endpoint_id": endpoint_id,
        "template_id": template.id,
        "template_hash": template.hash_id,
    }
    if plan.group:
        await vast.console("PUT", f"workergroups/{plan.group.id}/", group)
    else:
        try:
            await _create(vast, plan, "group", "workergroups/", group)
        except ControlPlaneError as error:
            # An empty endpoint is known as the file's only by its numbers, which may now be edited.
            if not (error.is_transient or plan.endpoint):
                await vast.console("DELETE", f"endptjobs/{endpoint_id}/")
            raise
    # This comes last, because Vast may not list a group's numbers, and then only these tell.
    if plan.old_scaling:
        await vast.console("PUT", f"endptjobs/{endpoint_id}/", plan.endpoint_fields)


async def _create_template(vast: Vast, plan: Plan) -> Template:
    reply, found = await _create(vast, plan, "template", "template/", plan.release.template)
    return found or read_field(reply, "template", Template)


async def _create_endpoint(vast: Vast, plan: Plan) -> int:
    reply, found = await _create(vast, plan, "endpoint", "endptjobs/", plan.endpoint_fields)
    return int(found["id"]) if found else read_field(reply, "result", int)


async def _create(vast: Vast, plan: Plan, part: str, path: str, fields: Fields) -> tuple[Any, Any]:
    """Return Vast's reply or, if that is lost, this part of the plan as the account now has it.

    A call without an answer may still take effect, so it is never sent again.
    """
    try:
        return await vast.console("POST", path, fields), None
    except ControlPlaneError as error:
        if not error.is_transient:
            raise
        problem = str(error)
    for pause_s in _LOOKS_AFTER_S:
        await asyncio.sleep(pause_s)
        if found := getattr(make_plan(plan.file, plan.release, await vast.account()), part):
            return None, found
    raise SetupError(f"{problem}. Wait a minute and run the same command, which goes on from here")

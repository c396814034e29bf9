"""A team with a list of models reaches only those, and learns of no others."""

from collections.abc import Iterable

from workergate.http.errors import HttpError
from workergate_router.fleet.catalog import Catalog, Choice
from workergate_router.teams.team import Team


def choose_for(team: Team, catalog: Catalog, path: str | None, name: str | None) -> Choice:
    """Choose as the catalog does, but only among the team's models."""
    if team.models is None:
        return catalog.choose(path, name)
    # An engine such as Ollama serves names that the catalog does not know, so the name counts too.
    if name is not None and not team.may_use(name):
        raise no_access(team)
    try:
        choice = catalog.choose(path, name)
    except HttpError:  # its message names the other models
        raise no_access(team) from None
    if choice.pools and not team.may_use(choice.model):
        raise no_access(team)
    return choice


def check_spelling(team: Team, field_names: Iterable[str]) -> None:
    """Refuse a field such as `Model`, which the gateway would ignore and Ollama would obey."""
    if team.models is None:
        return
    if any(name.casefold() == "model" and name != "model" for name in field_names):
        raise HttpError(400, "write `model` in lower case")


def no_access(team: Team) -> HttpError:
    names = ", ".join(team.models or ()) or "none"
    message = f"no worker serves that model to the team {team.name}; its models are: {names}"
    return HttpError(404, message, code="model_not_found")

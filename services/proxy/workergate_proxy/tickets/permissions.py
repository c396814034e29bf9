"""What a valid ticket may still not ask for: another model, or another team's stored response."""

import contextlib
from collections.abc import Callable

import msgspec
from msgspec import Raw

from workergate.http.refusals import Cause, Refusal
from workergate.payloads.bounded_json import split_object
from workergate.vast.additions import EVERY_MODEL
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.tickets.envelope import AnyTicket
from workergate_proxy.tickets.response_owners import ResponseOwners

_RESPONSES = "/v1/responses"
_LONGEST_NAME_BYTES = 2048
_OFF = (Raw(b"false"), Raw(b"null"))


class Permissions:
    def __init__(self, readiness: Readiness, owners: ResponseOwners) -> None:
        self._readiness = readiness
        self._owners = owners

    def check(self, path: str, payload: Raw, ticket: AnyTicket) -> None:
        """Raises Refusal. Most requests need no look at their payload."""
        own = self._readiness.engine.models if ticket.models and self._readiness.engine else ()
        other_models = set(ticket.models).difference(own) if own else ()
        if not other_models and path != _RESPONSES:
            return
        for fields in _levels(payload):
            # An engine such as llama.cpp answers to any name. Only the fleet's names are refused.
            model = _text(fields.get("model"))
            if (
                model
                and model not in own
                and (model in other_models or EVERY_MODEL in other_models)
            ):
                # After a 503, Vast's client asks for another ticket.
                message = "this worker does not have that model; ask /route/ again, with `model`"
                raise Refusal(Cause.WRONG_MODEL, message)
            if path == _RESPONSES:
                self._check_response(fields, ticket.team)

    def reply_watcher(self, path: str, team: str) -> Callable[[bytes], None] | None:
        """Return what must see the reply's pieces before the client does, if anything."""
        return self._owners.recorder(team) if team and path == _RESPONSES else None

    def _check_response(self, fields: dict[str, Raw], team: str) -> None:
        if fields.get("background", _OFF[0]) not in _OFF:
            # The engine would answer at once, and then work outside the queue and the accounts.
            message = "`background` is not served; submit the request as a job instead"
            raise Refusal(Cause.UNSUPPORTED, message)
        previous = _text(fields.get("previous_response_id"))
        if team and previous and self._owners.team_of(previous) != team:
            if not self._readiness.restored:  # its owner may yet be found in Redis
                raise self._readiness.refusal()
            message = "this worker has given your team no response with that previous_response_id"
            raise Refusal(Cause.NO_SUCH_RESPONSE, message)


def _levels(payload: Raw) -> list[dict[str, Raw]]:
    """The payload's fields and those of its `input`, which a route may take for the payload."""
    levels = []
    with contextlib.suppress(ValueError, RecursionError):  # the route refuses it later
        levels.append(fields := split_object(payload))
        if "input" in fields and memoryview(fields["input"])[0] == ord("{"):
            levels.append(split_object(fields["input"]))
    return levels


def _text(raw: Raw | None) -> str | None:
    if raw is None or memoryview(raw)[0] != ord('"'):
        return None
    with contextlib.suppress(ValueError):
        if len(raw) <= _LONGEST_NAME_BYTES:
            return msgspec.json.decode(raw, type=str)
    return "(unreadable)"

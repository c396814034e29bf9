"""What a valid ticket may still not ask for: another model, or another team's stored response."""

import contextlib
from collections.abc import Callable, Collection

import msgspec
from msgspec import Raw

from workergate.http.errors import Cause, HttpError
from workergate.payloads.bounded_json import split_object
from workergate.payloads.response_ids import is_response_id
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.tickets.envelope import AnyTicket
from workergate_proxy.tickets.key_source import PublicKeySource
from workergate_proxy.tickets.response_owners import ResponseOwners

_RESPONSES = "/v1/responses"
_IDS = "previous_response_id", "request_id"
_LONGEST_NAME_BYTES = 2048
_OFF = (Raw(b"false"), Raw(b"null"))


class Permissions:
    def __init__(
        self, readiness: Readiness, owners: ResponseOwners, router: PublicKeySource
    ) -> None:
        self._readiness = readiness
        self._owners = owners
        self._router = router

    def check(self, path: str, payload: Raw, ticket: AnyTicket, *, in_session: bool) -> None:
        """Raises Refusal. Most requests need no look at their payload."""
        other_models = self._other_models(ticket)
        if not other_models and path != _RESPONSES:
            return
        for fields in _levels(payload):
            # An engine such as llama.cpp answers to any name. Only the fleet's names are refused.
            if (model := _text(fields.get("model"))) and model in other_models:
                if in_session:  # which cannot move, so another try would not help
                    raise HttpError(Cause.NO_SUCH_MODEL, "the session's worker has another model")
                self._router.wanted_models.add(model)
                # After a 503, Vast's client asks for another ticket.
                message = "this worker does not have that model; ask /route/ again, with `model`"
                raise HttpError(Cause.WRONG_MODEL, message)
            if path == _RESPONSES:
                self._check_response(fields, ticket.team)

    def _other_models(self, ticket: AnyTicket) -> Collection[str]:
        """Return the fleet's other models. Either the ticket or the bulletin may be the newer."""
        engine = self._readiness.engine
        if not ticket.key_id or not (engine and engine.models):  # the gateway has looked already
            return ()
        return {*ticket.models, *self._router.bulletin.models}.difference(engine.models)

    def reply_observer(self, path: str, team: str) -> Callable[[bytes], None] | None:
        """Return what must see the reply's pieces before the client does, if anything."""
        return self._owners.recorder(team) if team and path == _RESPONSES else None

    def _check_response(self, fields: dict[str, Raw], team: str) -> None:
        if fields.get("background", _OFF[0]) not in _OFF:
            # The engine would answer at once, and then work outside the queue and the accounts.
            message = "`background` is not served; submit the request as a job instead"
            raise HttpError(Cause.UNSUPPORTED, message)
        previous, chosen = (_text(fields.get(name)) for name in _IDS)
        if not (team and (previous or chosen)):
            return
        if not self._readiness.restored:  # its owner may yet be found in Redis
            raise self._readiness.refusal()
        # vLLM stores a conversation under its `request_id`, in place of any that had it before.
        if chosen and not (is_response_id(chosen) and self._owners.reserve(chosen, team)):
            message = "use a request_id of your own, of up to 256 letters, digits and _.:=/+@-"
            raise HttpError(Cause.UNSUPPORTED, message)
        if previous and not (is_response_id(previous) and self._owners.team_of(previous) == team):
            message = "this worker has given your team no response with that previous_response_id"
            raise HttpError(Cause.NO_SUCH_RESPONSE, message)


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

"""Even a valid ticket may not ask for another worker's model, or another team's response."""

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
_ID_FIELDS = "previous_response_id", "request_id"
_MAX_NAME_BYTES = 2048
_FALSE_OR_NULL = (Raw(b"false"), Raw(b"null"))


class Permissions:
    def __init__(
        self, readiness: Readiness, owners: ResponseOwners, key_source: PublicKeySource
    ) -> None:
        self._readiness = readiness
        self._owners = owners
        self._key_source = key_source

    def check(self, path: str, payload: Raw, ticket: AnyTicket, *, in_session: bool) -> None:
        """Raise HttpError if the payload asks for something that the ticket does not allow."""
        other_models = self._other_models(ticket)
        if not other_models and path != _RESPONSES:
            return
        for fields in _field_levels(payload):
            # An engine such as llama.cpp accepts any model name, so only the names of the fleet's
            # other models are refused.
            if (model := _string_value(fields.get("model"))) and model in other_models:
                if in_session:  # a session cannot change workers, so a retry would not help
                    raise HttpError(Cause.NO_SUCH_MODEL, "the session's worker has another model")
                self._key_source.wanted_models.add(model)
                # After a 503, Vast's client asks for another ticket.
                message = "this worker does not have that model; ask /route/ again, with `model`"
                raise HttpError(Cause.WRONG_MODEL, message)
            if path == _RESPONSES:
                self._check_response(fields, ticket.team)

    def _other_models(self, ticket: AnyTicket) -> Collection[str]:
        """Return the fleet's other models. Either the ticket or the bulletin may be the newer."""
        engine = self._readiness.engine
        # A ticket without `key_id` is Vast's or the gateway's, and the gateway checks the model.
        if not ticket.key_id or not (engine and engine.models):
            return ()
        return {*ticket.models, *self._key_source.bulletin.models}.difference(engine.models)

    def reply_observer(self, path: str, team: str) -> Callable[[bytes], None] | None:
        """Return the function, if any, that must see each piece of a reply before the client."""
        return self._owners.recorder(team) if team and path == _RESPONSES else None

    def _check_response(self, fields: dict[str, Raw], team: str) -> None:
        if fields.get("background", _FALSE_OR_NULL[0]) not in _FALSE_OR_NULL:
            # The engine would answer at once, and then work outside the queue and the accounts.
            message = "`background` is not served; submit the request as a job instead"
            raise HttpError(Cause.UNSUPPORTED, message)
        previous, chosen = (_string_value(fields.get(name)) for name in _ID_FIELDS)
        if not (team and (previous or chosen)):
            return
        if not self._readiness.restored:  # the response's owner may still be loaded from Redis
            raise self._readiness.refusal()
        # vLLM stores a conversation under its `request_id`, overwriting any other with that id.
        if chosen and not (is_response_id(chosen) and self._owners.reserve(chosen, team)):
            message = "use a request_id of your own, of up to 256 letters, digits and _.:=/+@-"
            raise HttpError(Cause.UNSUPPORTED, message)
        if previous and not (is_response_id(previous) and self._owners.team_of(previous) == team):
            message = "this worker has given your team no response with that previous_response_id"
            raise HttpError(Cause.NO_SUCH_RESPONSE, message)


def _field_levels(payload: Raw) -> list[dict[str, Raw]]:
    """Return the payload's fields and those of its `input`, which a route may unwrap."""
    levels = []
    with contextlib.suppress(ValueError, RecursionError):  # the route refuses it later
        levels.append(fields := split_object(payload))
        if "input" in fields and memoryview(fields["input"])[0] == ord("{"):
            levels.append(split_object(fields["input"]))
    return levels


def _string_value(raw: Raw | None) -> str | None:
    """Return a JSON string's value, a placeholder if it is unreadable, or None for other types."""
    if raw is None or memoryview(raw)[0] != ord('"'):
        return None
    with contextlib.suppress(ValueError):
        if len(raw) <= _MAX_NAME_BYTES:
            return msgspec.json.decode(raw, type=str)
    return "(unreadable)"

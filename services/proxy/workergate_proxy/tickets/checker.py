"""Whether a ticket was signed by the control plane, for this worker, and is still unused."""

import hmac
from typing import NamedTuple

from msgspec import Raw

from workergate.http.errors import Cause, HttpError
from workergate.vast.signatures import RsaKey, verifies
from workergate.vast.wire import full_message, gateway_message, url_message
from workergate_proxy.tickets.envelope import Ticket, whole_ticket
from workergate_proxy.tickets.replay import ReplayCache, ticket_nonce


class SignatureError(HttpError):
    def __init__(self) -> None:
        super().__init__(Cause.BAD_TICKET, "the ticket's signature does not match")


class _Signed(NamedTuple):
    url: str
    signature: bytes


class TicketChecker:
    """Vast's URL-signed tickets and our gateway's are reusable: each kind has one signature."""

    def __init__(self, worker_url: str, used: ReplayCache, *, accept_url_form: bool) -> None:
        self.key: RsaKey | None = None
        self._worker_url = worker_url
        self._used = used
        self._protocol_has_url_form = self._accept_url_form = accept_url_form
        self._reusable: dict[bool, _Signed] = {}  # by whether it is the gateway's

    def set_key(self, key: RsaKey, is_routers: bool = False) -> None:
        """Our router gives clients only tickets that work once, so its key verifies no others."""
        accept_url_form = self._protocol_has_url_form and not is_routers
        if self.key is None or key != self.key or accept_url_form != self._accept_url_form:
            self.key, self._accept_url_form, self._reusable = key, accept_url_form, {}

    def recognises(self, ticket: Ticket) -> bool:
        """Whether it is a reusable ticket whose signature has been verified before."""
        if ticket.url.rstrip("/") != self._worker_url:
            raise HttpError(Cause.BAD_TICKET, "the ticket is for another worker's URL")
        known = self._reusable.get(ticket.gateway)
        return known is not None and hmac.compare_digest(ticket.signature.encode(), known.signature)

    def verify(self, ticket: Ticket, raw: Raw) -> int | None:
        """Returns the mark of a fully signed ticket, for `redeem`."""
        if self.recognises(ticket):
            return None
        assert self.key is not None
        signature = ticket.signature.encode()
        if not ticket.gateway:
            message = full_message(whole_ticket(raw))
            if verifies(self.key, message, signature):
                return ticket_nonce(ticket.reqnum, message)
        # Once the URL's one signature is known, a forgery costs one check, not two.
        known = self._reusable.get(ticket.gateway)
        may_be_new = (ticket.gateway or self._accept_url_form) and not (
            known and known.url == ticket.url
        )
        message_of = gateway_message if ticket.gateway else url_message
        if not (may_be_new and verifies(self.key, message_of(ticket.url), signature)):
            raise SignatureError
        self._reusable[ticket.gateway] = _Signed(ticket.url, signature)
        return None

    def redeem(self, nonce: int | None) -> None:
        if nonce is not None and not self._used.use(nonce):
            raise HttpError(Cause.BAD_TICKET, "the ticket has been used; ask /route/ for a new one")

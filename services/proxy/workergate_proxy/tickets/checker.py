"""The checker tests that a ticket was signed for this worker. `redeem` refuses a replay."""

import hmac
from typing import NamedTuple

from msgspec import Raw

from workergate.http.errors import Cause, HttpError
from workergate.vast.signatures import RsaKey, verifies
from workergate.vast.wire import full_message, gateway_message, url_message
from workergate_proxy.tickets.envelope import Ticket, decode_full_ticket
from workergate_proxy.tickets.replay import ReplayCache, ticket_nonce


class SignatureError(HttpError):
    def __init__(self) -> None:
        super().__init__(Cause.BAD_TICKET, "the ticket's signature does not match")


class _CachedSignature(NamedTuple):
    url: str
    signature: bytes


class TicketChecker:
    """The checker knows three kinds of ticket.

    A fully signed ticket has a signature over all its fields, and works once. Vast's URL-signed
    tickets and our gateway's tickets are reusable. Their signature covers only the worker's URL, so
    it is the same on each ticket of its kind. It is verified once and then cached.
    """

    def __init__(
        self, worker_url: str, replay_cache: ReplayCache, *, accept_url_signed: bool
    ) -> None:
        self.key: RsaKey | None = None
        self._worker_url = worker_url
        self._replay_cache = replay_cache
        self._protocol_has_url_signed = self._accept_url_signed = accept_url_signed
        self._reusable: dict[bool, _CachedSignature] = {}  # the key is `ticket.gateway`

    def set_key(self, key: RsaKey, is_router_key: bool = False) -> None:
        """Verify tickets with this key from here on.

        Our router gives clients only single-use tickets, so its key accepts no URL-signed ones.
        """
        accept_url_signed = self._protocol_has_url_signed and not is_router_key
        if self.key is None or key != self.key or accept_url_signed != self._accept_url_signed:
            self.key, self._accept_url_signed, self._reusable = key, accept_url_signed, {}

    def is_cached(self, ticket: Ticket) -> bool:
        """Return whether the signature is cached. Raise HttpError for another worker's ticket."""
        if ticket.url.rstrip("/") != self._worker_url:
            raise HttpError(Cause.BAD_TICKET, "the ticket is for another worker's URL")
        known = self._reusable.get(ticket.gateway)
        return known is not None and hmac.compare_digest(ticket.signature.encode(), known.signature)

    def verify(self, ticket: Ticket, raw: Raw) -> int | None:
        """Verify the signature, and return a single-use ticket's nonce for `redeem`."""
        if self.is_cached(ticket):
            return None
        assert self.key is not None
        signature = ticket.signature.encode()
        if not ticket.gateway:
            message = full_message(decode_full_ticket(raw))
            if verifies(self.key, message, signature):
                return ticket_nonce(ticket.reqnum, message)
        # A URL has only one valid signature. Once that is cached, any other is wrong, so a forgery
        # costs one RSA check and not two.
        known = self._reusable.get(ticket.gateway)
        may_be_new = (ticket.gateway or self._accept_url_signed) and not (
            known and known.url == ticket.url
        )
        message_of = gateway_message if ticket.gateway else url_message
        if not (may_be_new and verifies(self.key, message_of(ticket.url), signature)):
            raise SignatureError
        self._reusable[ticket.gateway] = _CachedSignature(ticket.url, signature)
        return None

    def redeem(self, nonce: int | None) -> None:
        """Mark a single-use ticket as used, or raise HttpError if it already is."""
        if nonce is not None and not self._replay_cache.use(nonce):
            raise HttpError(Cause.BAD_TICKET, "the ticket has been used; ask /route/ for a new one")

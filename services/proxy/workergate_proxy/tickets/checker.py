"""Whether a ticket was signed by the control plane, for this worker, and is still unused."""

import hmac

from msgspec import Raw

from workergate.http.refusals import Cause, Refusal
from workergate.vast.signatures import RsaKey, verifies
from workergate.vast.wire import full_message, url_message
from workergate_proxy.tickets.envelope import Ticket, whole_ticket
from workergate_proxy.tickets.replay import UsedTickets, ticket_mark


class SignatureError(Refusal):
    def __init__(self) -> None:
        super().__init__(Cause.BAD_TICKET, "the ticket's signature does not match")


class TicketChecker:
    def __init__(self, worker_url: str, used: UsedTickets, *, accept_url_form: bool) -> None:
        self.key: RsaKey | None = None
        self._worker_url = worker_url
        self._used = used
        self._accept_url_form = accept_url_form
        self._signed_url, self._url_signature = "", b""

    def set_key(self, key: RsaKey) -> None:
        if self.key is None or key != self.key:
            self.key, self._signed_url, self._url_signature = key, "", b""

    def recognises(self, ticket: Ticket) -> bool:
        """Every ticket that is signed over the URL alone carries the same signature."""
        if ticket.url.rstrip("/") != self._worker_url:
            raise Refusal(Cause.BAD_TICKET, "the ticket is for another worker's URL")
        signature = ticket.signature.encode()
        return bool(signature) and hmac.compare_digest(signature, self._url_signature)

    def verify(self, ticket: Ticket, raw: Raw) -> int | None:
        """Returns the mark of a fully signed ticket, for `spend`."""
        if self.recognises(ticket):
            return None
        assert self.key is not None
        signature, message = ticket.signature.encode(), full_message(whole_ticket(raw))
        if verifies(self.key, message, signature):
            return ticket_mark(ticket.reqnum, message)
        # A URL has only one signature, so once that is known a forgery costs one check, not two.
        may_be_new = self._accept_url_form and ticket.url != self._signed_url
        if not (may_be_new and verifies(self.key, url_message(ticket.url), signature)):
            raise SignatureError
        self._signed_url, self._url_signature = ticket.url, signature
        return None

    def spend(self, mark: int | None) -> None:
        if mark is not None and not self._used.use(mark):
            raise Refusal(Cause.BAD_TICKET, "the ticket has been used; ask /route/ for a new one")

"""Whether a ticket was signed by the control plane, for this worker, and is still unused."""

import base64
import hmac

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from msgspec import Raw

from workergate.wire import full_message, url_message
from workergate_proxy.envelope import Ticket, whole_ticket
from workergate_proxy.refusals import Cause, Refusal
from workergate_proxy.replay import UsedTickets, ticket_mark


class SignatureError(Refusal):
    def __init__(self) -> None:
        super().__init__(Cause.BAD_TICKET, "the ticket's signature does not match")


class TicketChecker:
    def __init__(self, worker_url: str, used: UsedTickets, *, accept_url_form: bool) -> None:
        self.key: RSAPublicKey | None = None
        self._worker_url = worker_url
        self._used = used
        self._accept_url_form = accept_url_form
        self._url_signature = b""

    def set_key(self, key: RSAPublicKey) -> None:
        if key != self.key:
            self.key, self._url_signature = key, b""

    def verify(self, ticket: Ticket, raw: Raw) -> int | None:
        """Returns the mark of a fully signed ticket, for `spend`."""
        if ticket.url.rstrip("/") != self._worker_url:
            raise Refusal(Cause.BAD_TICKET, "the ticket is for another worker's URL")
        signature = ticket.signature.encode()
        # Every ticket that is signed over the URL alone carries the same signature.
        if signature and hmac.compare_digest(signature, self._url_signature):
            return None
        message = full_message(whole_ticket(raw))
        if self._verifies(message, signature):
            return ticket_mark(ticket.reqnum, message)
        if not (self._accept_url_form and self._verifies(url_message(ticket.url), signature)):
            raise SignatureError
        self._url_signature = signature
        return None

    def spend(self, mark: int | None) -> None:
        if mark is not None and not self._used.use(mark):
            raise Refusal(Cause.BAD_TICKET, "the ticket has been used; ask /route/ for a new one")

    def _verifies(self, message: bytes, signature: bytes) -> bool:
        assert self.key is not None
        try:
            self.key.verify(base64.b64decode(signature), message, PKCS1v15(), SHA256())
        except (InvalidSignature, ValueError):
            return False
        return True

"""A `Team` holds a team's share and limits. A limit of None is no limit."""

import hashlib

from msgspec import Struct


class Team(Struct, frozen=True):
    name: str
    share: float = 1.0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    tokens_per_month: int | None = None
    models: tuple[str, ...] | None = None

    @property
    def has_token_limit(self) -> bool:
        return self.tokens_per_minute is not None or self.tokens_per_month is not None

    @property
    def has_limit(self) -> bool:
        return self.requests_per_minute is not None or self.has_token_limit

    @property
    def is_restricted(self) -> bool:
        return self.has_limit or self.models is not None

    def may_use(self, model: str) -> bool:
        return self.models is None or model.casefold() in map(str.casefold, self.models)

    def ticket_key_id(self, key_id: str) -> str:
        """Return the id under which one of the team's keys gets tickets.

        It changes with the team's kinds of restriction, which ends older tickets and sessions.
        """
        if not self.is_restricted:
            return key_id
        restrictions = key_id, self.has_limit, self.has_token_limit, sorted(self.models or ())
        return hashlib.sha256(ascii(restrictions).encode()).hexdigest()[:16]

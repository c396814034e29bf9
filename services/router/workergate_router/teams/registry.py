"""The registry holds the teams of `teams.yaml`. A file with a mistake changes nothing."""

import contextlib
import logging
from typing import NoReturn

from workergate.errors import SetupError
from workergate.runtime.files import replace_file
from workergate.settings import RouterSettings
from workergate_router.teams.key_file import Key
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.team import Team
from workergate_router.teams.team_file import MistakeError, parse_teams
from workergate_router.teams.watched_file import WatchedFile

log = logging.getLogger(__name__)


class TeamRegistry:
    def __init__(self, settings: RouterSettings, keys: KeyRegistry) -> None:
        self.listed: dict[str, Team] = {}
        self._keys = keys
        path = settings.router_teams_file or settings.state_dir / "teams.yaml"
        self._file = WatchedFile(path, must_exist=bool(settings.router_teams_file))
        # With this copy of the last right file, a router can restart while the file has a mistake.
        self._copy = settings.state_dir / "router-teams.v1.yaml"
        self._mistake = ""
        with contextlib.suppress(OSError, ValueError, MistakeError):
            self.listed = parse_teams(self._copy.read_text(encoding="utf-8"))
        self._load()
        if self._mistake and not self.listed:
            raise SetupError(self._mistake)
        self._log_problems()

    def of(self, key: Key) -> Team:
        return self.named(key.name)

    def named(self, name: str) -> Team:
        return self.listed.get(name) or Team(name)

    def shares(self) -> dict[str, float]:
        """Return each team's share for the workers' queues, or nothing if there is one team."""
        names = self._keys.team_names
        return {name: self.named(name).share for name in names} if len(names) > 1 else {}

    @property
    def problems(self) -> list[str]:
        mistakes = [f"{self._mistake}. The last right file still holds"] if self._mistake else []
        return mistakes + [
            f"{self._file.path} names the team {name}, but no key has that name"
            for name in sorted(self.listed.keys() - self._keys.team_names)
        ]

    async def watch_file(self) -> NoReturn:
        await self._file.watch(self._reload)

    def retry(self) -> None:
        """Try a file with a mistake again after the keys have changed, which may have mended it."""
        if self._mistake:
            self._load()

    def _reload(self) -> None:
        self._load()
        log.info("%s has changed; %d teams are listed", self._file.path, len(self.listed))
        self._log_problems()

    def _load(self) -> None:
        try:
            self.listed = parse_teams(self._file.text, self.listed.keys(), self._keys.team_names)
        except MistakeError as mistake:
            self._mistake = f"{self._file.path}, {mistake}"
            return
        self._mistake = ""
        try:
            if self.listed:
                replace_file(self._copy, self._file.text.encode(), durable=False)
            else:
                self._copy.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot write %s: %s", self._copy, error.strerror)

    def _log_problems(self) -> None:
        for problem in self.problems:
            log.error("%s", problem)

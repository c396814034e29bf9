import json
import logging

import pytest

from workergate.runtime.logs import LogLimiter, configure_logging

log = logging.getLogger("workergate.test")


@pytest.fixture
def restored_logging(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(logging, "raiseExceptions", True)


def test_outside_text_cannot_forge_a_line(restored_logging, capsys):
    configure_logging("proxy")
    log.warning("%s", "one\ntwo\x1b[2J", extra={"request_idx": 7})

    assert capsys.readouterr().err.endswith("warning proxy    request 7: one\\ntwo\\x1b[2J\n")


def test_json_lines_carry_the_request_index(restored_logging, capsys):
    configure_logging("proxy", log_format="json")
    log.info("one\ntwo", extra={"request_idx": 0})

    line = json.loads(capsys.readouterr().err)
    assert (line["service"], line["request_idx"], line["message"]) == ("proxy", 0, "one\ntwo")


def test_a_flood_is_logged_once_an_interval_with_its_count(caplog):
    times = iter([0, 1, 2, 11])
    log_limiter = LogLimiter(log, interval_s=10, clock=lambda: next(times))
    for _ in range(4):
        log_limiter.warn("cause", "refused")

    assert caplog.messages == ["refused", "refused (2 more like this were not logged)"]

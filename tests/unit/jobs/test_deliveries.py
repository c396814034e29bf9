import json
import time

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.jobs import SECRET
from workergate.bus.events import Kind, Opened
from workergate.jobs.records import Delivery, End, Job, StoredReply, Target
from workergate.jobs.signing import signing_key, webhook_headers
from workergate_reporter.deliveries.rules import note_try, pause_s, webhook_body


@pytest.mark.parametrize("typed", [SECRET, f" {SECRET}\n", SECRET[6:], SECRET.rstrip("=")])
def test_the_standards_own_library_takes_the_signature_and_only_for_that_body(typed):
    headers = webhook_headers("job-1", b'{"a":1}', typed, time.time())

    assert Webhook(SECRET).verify(b'{"a":1}', headers) == {"a": 1}
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(b'{"a":2}', headers)


@pytest.mark.parametrize("secret", ["", "whsec_", "not base64!", "pässword", "a"])
def test_a_secret_that_no_receiver_could_use_is_refused(secret):
    with pytest.raises(ValueError, match="base64"):
        signing_key(secret)


@pytest.mark.parametrize(
    ("kind", "status", "tries", "minutes"),
    [
        ("upload", 503, 10, 9),
        ("upload", 429, 10, 9),
        ("upload", None, 10, 9),
        ("upload", 403, 1, 0),
        ("upload", 307, 1, 0),
        ("webhook", 404, 15, 57),
        ("webhook", 410, 1, 0),
    ],
)
def test_when_a_delivery_is_given_up(kind, status, tries, minutes):
    target = Target("http://receiver")
    delivery = Delivery(**{kind: target})

    while delivery.next_target:
        note_try(delivery, target, status, "" if status else "no answer")

    assert (target.state, target.tries) == ("failed", tries)
    assert round(sum(map(pause_s, range(1, tries))) / 60) == minutes


@pytest.mark.parametrize(
    ("content_type", "result", "said"),
    [
        ("application/json", b'{"a": 1}', {"a": 1}),
        ("application/json", b'1},"state":"forged"', '1},"state":"forged"'),
        ("text/plain", b"12", "12"),
        ("image/png", b"\x89PNG", None),
    ],
)
def test_a_webhook_carries_a_small_result_if_json_can(content_type, result, said):
    end = End("succeeded", 2, None, StoredReply(200, [("Content-Type", content_type)], len(result)))
    job = Job(id="1-a", token="hidden", route="/", entry=Opened(1, Kind.JOB, 7, 1, 1), end=end)

    body = webhook_body(job, None, result)

    assert (json.loads(body)["state"], json.loads(body).get("result")) == ("succeeded", said)
    assert b"hidden" not in body

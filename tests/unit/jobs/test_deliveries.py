import json
import time

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.jobs import SECRET
from workergate.jobs.delivery import Delivery, Target
from workergate_jobs.deliveries.headers import read_headers
from workergate_jobs.deliveries.rules import (
    AttemptResult,
    record_attempt,
    retry_delay_s,
    upload_headers,
    webhook_body,
)
from workergate_jobs.deliveries.signing import signing_key, webhook_headers
from workergate_jobs.records import End, Job, StoredReply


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
    ("kind", "answer", "tries", "minutes"),
    [
        ("upload", AttemptResult(503), 10, 10),
        ("upload", AttemptResult(429), 10, 10),
        ("upload", AttemptResult(reason="no answer"), 10, 10),
        ("upload", AttemptResult(307), 10, 10),
        ("upload", AttemptResult(400, "RequestTimeout"), 10, 10),
        ("upload", AttemptResult(400, "InvalidArgument"), 1, 0),
        ("upload", AttemptResult(403), 1, 0),
        ("upload", AttemptResult(301), 1, 0),
        ("webhook", AttemptResult(404), 15, 64),
        ("webhook", AttemptResult(410), 1, 0),
        ("engine", AttemptResult(503), 15, 64),
        ("engine", AttemptResult(500), 1, 0),
        ("engine", AttemptResult(reason="it broke off"), 1, 0),
        ("engine", AttemptResult(unsent=True), 15, 64),
    ],
)
def test_when_a_delivery_is_given_up(kind, answer, tries, minutes):
    target = Target("http://receiver")
    to_engine = kind == "engine"
    delivery = Delivery(**{"webhook" if to_engine else kind: target}, to_engine=to_engine)

    while delivery.next_target:
        record_attempt(delivery, target, answer)

    assert (target.state, target.tries) == ("failed", tries)
    assert round(sum(retry_delay_s(each, "", 0, 0.5) for each in range(1, tries)) / 60) == minutes


@pytest.mark.parametrize(
    ("retry_after", "seconds"),
    [
        ("", 4),
        (" 40 ", 40),
        ("1", 4),
        ("86400", 600),
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        *[(odd, 4) for odd in ("soon", "nan", "-5", "9" * 400, "1 Jan 99999999999999 00:00")],
    ],
)
def test_a_pause_is_at_least_what_the_receiver_asks_for_and_varies(retry_after, seconds):
    assert [retry_delay_s(3, retry_after, 100, chance) for chance in (0, 1)] == [
        seconds,
        1.25 * seconds,
    ]


@pytest.mark.parametrize(
    ("query", "given", "sent"),
    [
        ("X-Amz-Signature=a", {}, {"content-type": "image/png"}),
        ("AWSAccessKeyId=a&Signature=b", {}, {}),
        ("AWSAccessKeyId=a&Signature=b&content-type=a%2Fb%3B%20c", {}, {"content-type": "a/b; c"}),
        ("sig=a", {"Content-Type": "", " X-A ": " b "}, {"x-a": "b"}),
    ],
)
def test_the_headers_of_an_upload(query, given, sent):
    target = Target(f"http://store/a?{query}", headers=read_headers(given))

    assert upload_headers(target, StoredReply(200, [("Content-Type", "image/png")], 1)) == sent


@pytest.mark.parametrize(
    "given",
    [
        {"Host": "other"},
        {"content-length": "1"},
        {"Transfer-Encoding": "chunked"},
        {"a": "b\r\nc: d"},
        {"a: b": "c"},
        {"a": "1", "A": "2"},
        {"a": "b" * 9000},
    ],
)
def test_headers_that_would_change_the_request_itself_are_refused(given):
    with pytest.raises(ValueError, match=r"by the worker|one line|name|twice|longer"):
        read_headers(given)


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
    job = Job(
        id="1-a", token="hidden", route="/", created_at=1, deadline_at=2, state=end.state, end=end
    )

    body = webhook_body(job, None, result)

    assert (json.loads(body)["state"], json.loads(body).get("result")) == ("succeeded", said)
    assert b"hidden" not in body

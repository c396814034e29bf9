"""A huge field of a job's or a session's terms is refused, in little more memory than its body."""

import io
import json
from pathlib import Path

from tests.support.jobs import order

MB = 1_000_000
HUGE = "@huge@"
TEXT = ("\N{GRINNING FACE}" + "a" * 30 * MB).encode()  # decoded, it takes four times as much


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


async def test_each_huge_field_is_refused_cheaply(make_worker):
    # malloc would otherwise keep the blocks of one request, and hide what the next one takes.
    worker = await make_worker(MALLOC_MMAP_THRESHOLD_=2**17).start()
    job_terms = (
        *({name: HUGE} for name in ("key", "route", "upload_url", "webhook")),
        *({name: {HUGE: "a"}} for name in ("webhook", "upload_headers")),
        *({"webhook": {name: HUGE}} for name in ("url", "secret")),
        {"upload_headers": {"a": HUGE}},
        {HUGE: "a"},
    )
    calls = [
        *(("jobs/submit", {"payload": order(terms)}) for terms in job_terms),
        ("jobs/submit", {"payload": order(), "session_id": HUGE}),
        *(("jobs/get", {"id": "a", "token": "a", name: HUGE}) for name in ("id", "token")),
        ("jobs/cancel", {"payload": {"id": HUGE, "token": "a"}}),
        ("session/create", {"payload": {"on_close_route": HUGE}}),
        ("session/create", {"payload": {"on_close_payload": HUGE}}),
        ("session/get", {"session_id": HUGE}),
        ("session/end", {"session_id": "a", "session_auth": HUGE}),
    ]
    proxy, problems = worker.service("proxy"), []

    for route, fields in calls:
        Path(f"/proc/{proxy.pid}/clear_refs").write_text("5")  # which resets the peak
        before = peak_mb(proxy)
        body = json.dumps({"auth_data": worker.ticket()} | fields).encode()
        sent = io.BytesIO(body.replace(HUGE.encode(), TEXT))
        async with worker.http.post(f"{worker.url}/{route}", data=sent) as reply:
            said, grown_mb = await reply.text(), peak_mb(proxy) - before
        print(route, fields, reply.status, f"{grown_mb:.0f} MB")
        if reply.status != 422 or len(said) > 1000 or grown_mb > 50:
            problems.append((route, fields, reply.status, said[:200], grown_mb))

    assert problems == []

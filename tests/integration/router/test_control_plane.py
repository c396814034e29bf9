"""The router's control plane, over HTTP."""

import asyncio
import base64
import ipaddress
import json

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding
from cryptography.x509.verification import PolicyBuilder, Store

from tests.support.control_plane import signing_key
from tests.support.router import API_KEY, Router, vast_client
from tests.support.waiting import HOST
from tests.support.worker import MASTER_TOKEN
from workergate.errors import SetupError

WORKER_URL = "http://worker.invalid:3000"  # never called: these tests stop at the ticket
SIGN = "/api/v0/sign_cert/?instance_id=1"


async def fetch(router, path, data=None, headers=None):
    method = "POST" if data else "GET"
    async with router.http.request(method, router.url + path, data=data, headers=headers) as reply:
        assert reply.status == 200, await reply.text()
        return await reply.read()


def csr_for(address):
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    return (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509.Name.from_rfc4514_string("CN=pyworker.vast.ai,ST=CA,C=US"))
        .add_extension(names, critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(signing_key("first"), hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )


@pytest.mark.parametrize(
    ("version", "signed"),
    [("1.1.0", ["url"]), ("0.2.0", ["cost", "endpoint", "reqnum", "request_idx", "url"])],
)
async def test_a_pyworkers_ticket_is_signed_in_the_form_that_it_checks(router, version, signed):
    await router.report_pyworker(WORKER_URL, version=version)

    ticket = await router.ticket(cost=7)

    assert (ticket["url"], ticket["cost"]) == (WORKER_URL, 7)
    message = json.dumps({name: ticket[name] for name in signed}, indent=4).encode()
    serialization.load_pem_public_key(await fetch(router, "/pubkey/")).verify(
        base64.b64decode(ticket["signature"]), message, padding.PKCS1v15(), hashes.SHA256()
    )


async def test_a_retry_keeps_its_index_and_gets_a_fresh_reqnum(router):
    waiting = await router.ticket(request_idx=0)
    assert "url" not in waiting
    assert "none has reported" in waiting["status"]
    await router.report(WORKER_URL)

    first, second = [await router.ticket(request_idx=waiting["request_idx"]) for _ in range(2)]

    assert first["request_idx"] == second["request_idx"] == waiting["request_idx"] > 0
    assert second["reqnum"] > first["reqnum"]


async def test_a_restart_keeps_the_keys_and_reqnum_rising(state_dir, http):
    lives = []
    for _ in range(2):
        async with Router(state_dir, http) as router:
            await router.report(WORKER_URL)
            keys = [await fetch(router, p) for p in ("/pubkey/", "/static/jvastai_root.cer")]
            lives.append((keys, (await router.ticket())["reqnum"]))

    assert lives[0][0] == lives[1][0]
    assert lives[0][1] < lives[1][1]
    assert {path.stat().st_mode & 0o777 for path in state_dir.glob("*.pem")} == {0o600}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/route/", {"endpoint_id": 1, "api_key": API_KEY}),
        (f"/route?api_key={API_KEY}", {"endpoint": "local", "cost": "12.5"}),
    ],
)
async def test_the_key_may_be_in_the_body_or_the_query(router, path, body):
    await router.report(WORKER_URL)

    assert (await router.call(path, body, headers=None))[1]["url"] == WORKER_URL


@pytest.mark.parametrize("headers", [None, {"Authorization": "Bearer wröng"}])
async def test_clients_need_the_key(router, headers):
    for path, body in [
        ("/route/", {"endpoint": "local"}),
        ("/get_endpoint_workers/", {"id": 1}),
        ("/api/v0/endptjobs/", None),
        ("/api/v0/endptjobs/1/", None),
        ("/v1/models", None),
        ("/v1/completions", {}),
    ]:
        status, reply = await router.call(path, body, headers)
        assert (status, "workergate key" in str(reply)) == (401, True), path


@pytest.mark.parametrize("mtoken", ["", "wrong", API_KEY])
async def test_workers_need_the_master_token(router, mtoken):
    deletion = {"worker_id": 1, "mtoken": mtoken, "requests": []}

    assert (await router.report(WORKER_URL, mtoken=mtoken))[0] == 401
    assert (await router.call("/delete_requests/", deletion))[0] == 401
    assert (await router.call("/delete_requests/", deletion | {"mtoken": MASTER_TOKEN}))[0] == 200
    assert "url" not in await router.ticket()


async def test_an_unset_master_token_is_not_an_empty_one(state_dir, http):
    async with Router(state_dir, http, MASTER_TOKEN="", REPORT_ADDR=WORKER_URL) as router:
        assert (await router.report(WORKER_URL, mtoken=""))[0] == 401


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/route/", b"{", 400, "truncated"),
        ("/route/", b"[]", 400, "object"),
        ("/route/", b'{"endpoint": "\xff"}', 400, "JSON"),
        ("/route/", b'{"x": ' + b"[" * 100_000, 400, "JSON"),
        ("/route/", {}, 400, "endpoint_id"),
        ("/route/", {"endpoint": "other"}, 400, "'other'"),
        ("/route/", {"endpoint_id": 9}, 400, "id 1"),
        ("/route/", {"endpoint": "local", "cost": -1}, 400, "cost"),
        ("/route/", {"endpoint": "local", "cost": "nan"}, 400, "cost"),
        ("/route/", {"endpoint": "local", "request_idx": 2**63}, 400, "request_idx"),
        ("/worker_status/", {"mtoken": MASTER_TOKEN}, 400, "`id`"),
        ("/get_endpoint_workers/", {"id": 9}, 400, "id 1"),
        ("/api/v0/endptjobs/x/", None, 404, "id 1"),
        ("/route/", None, 405, "POST"),
        ("/chat/completions", None, 404, "base URL"),
        (SIGN, b"not a CSR", 400, "PEM"),
        (SIGN, b"x" * 2_100_000, 413, "limit"),
        ("/api/v0/sign_cert/", csr_for("0.0.0.0"), 400, "instance_id"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
async def test_bad_input_is_named(router, path, body, status, named):
    headers = {"Authorization": f"Bearer {MASTER_TOKEN if 'sign_cert' in path else API_KEY}"}

    answered, reply = await router.call(path, body, headers)

    assert answered == status
    assert named in reply["error"]


@pytest.mark.parametrize("fields", [{"url": "ftp://x"}, {"url": ""}, {"max_perf": "inf"}])
async def test_an_unusable_status_is_refused(router, fields):
    status, reply = await router.report(**{"url": WORKER_URL} | fields)

    assert status == 400
    assert reply["error"].startswith(next(iter(fields)))


async def test_a_worker_may_move_but_two_may_not_share_an_id(router):
    first, second, third = (f"http://{name}.invalid" for name in ("first", "second", "third"))

    statuses = [(await router.report(url))[0] for url in (first, second, first, second, first)]
    assert statuses == [200, 200, 200, 409, 200]
    assert (await router.ticket())["url"] == first

    await router.report(third)
    assert (await router.ticket())["url"] == third


async def test_a_boot_error_without_an_address_reaches_clients(router):
    await router.report("", error_msg="BACKEND is unknown", max_perf=0)

    assert "BACKEND is unknown" in (await router.ticket())["status"]


@pytest.mark.parametrize(
    "rest", [b"\x01 HTTP/1.1\r\n\r\n", b" HTTP/1.1\r\nHost: x\r\nContent-Encoding: gzip\r\n"]
)
async def test_malformed_http_leaves_no_key_or_traceback_in_the_log(router, caplog, rest):
    reader, writer = await asyncio.open_connection(HOST, router.port)
    writer.write(f"POST /route/?api_key={API_KEY}".encode() + rest)
    writer.write(b"Content-Length: 8\r\n\r\nnot gzip")

    assert b" 400 " in await reader.readline()
    assert API_KEY not in caplog.text
    assert "Traceback" not in caplog.text
    writer.close()


@pytest.mark.parametrize(
    ("asked", "token", "valid_for"),
    [("0.0.0.0", None, HOST), ("0.0.0.0", MASTER_TOKEN, "192.0.2.7"), ("::1", MASTER_TOKEN, "::1")],
)
async def test_a_certificate_verifies_for_the_real_address(start_router, asked, token, valid_for):
    router = await start_router(ROUTER_OPEN_SIGNING=not token)
    await router.report("https://192.0.2.7:3000")
    headers = token and {"Authorization": f"Bearer {token}"}

    leaf = x509.load_pem_x509_certificate(await fetch(router, SIGN, csr_for(asked), headers))

    root = x509.load_pem_x509_certificate(await fetch(router, "/static/jvastai_root.cer"))
    address = x509.IPAddress(ipaddress.ip_address(valid_for))
    verifier = PolicyBuilder().store(Store([root])).build_server_verifier(address)
    assert verifier.verify(leaf, []) == [leaf, root]
    assert not leaf.extensions.get_extension_for_class(x509.BasicConstraints).value.ca


@pytest.mark.parametrize("headers", [{}, {"Authorization": f"Bearer {API_KEY}"}])
async def test_a_caller_without_the_master_token_gets_no_certificate(router, headers):
    assert (await router.call(SIGN, csr_for("0.0.0.0"), headers))[0] == 401


async def test_vasts_client_finds_the_endpoint_and_its_workers(router):
    await router.report(WORKER_URL, id=5, max_perf=42)

    async with vast_client(router.url) as client:
        endpoint = await client.get_endpoint("local")
        assert await client.fetch_endpoint(endpoint.id) == endpoint.data
        (worker,) = await endpoint.get_workers()

    assert (worker.id, worker.status, worker.measured_perf) == (5, "IDLE", 42)


async def test_a_taken_port_and_a_damaged_key_are_named(router, state_dir, tmp_path, http):
    with pytest.raises(SetupError, match="ROUTER_PORT"):
        await Router(state_dir, http, ROUTER_PORT=router.port).__aenter__()
    (tmp_path / "router-signing-key.pem").write_text("half a key")
    with pytest.raises(SetupError, match=r"router-signing-key\.pem is damaged"):
        await Router(tmp_path, http).__aenter__()

"""The router with TLS_CERT_FILE, whose certificate does not name the address that we call."""

import asyncio
import datetime
import json
import socket
import ssl
import subprocess

import aiohttp
import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from scripts.cache import CHECKOUT
from tests.support.waiting import HOST, is_listening, until
from tests.support.worker import WORKERGATE, clean_environment
from workergate.errors import SetupError
from workergate.runtime.http_client import control_plane_connector
from workergate.runtime.tls import CertificateFiles, router_context
from workergate.runtime.trust import RouterTrust
from workergate.runtime.x509 import host_name, private_pem
from workergate.settings import read_router_settings, read_settings

KEY = "key-of-the-tls-tests"


class Pair:
    """A certificate and its key, in files. Without an issuer it is self-signed."""

    def __init__(self, stem, host="gateway.example", issuer=None, *, is_authority=False):
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={host}")
        issuer = issuer or self
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
        serial, public = x509.random_serial_number(), self.key.public_key()
        signed = (
            x509.CertificateBuilder(issuer.name, self.name, public, serial, now - day, now + day)
            .add_extension(x509.SubjectAlternativeName([host_name(host)]), False)
            .add_extension(x509.BasicConstraints(is_authority, None), True)
            .sign(issuer.key, hashes.SHA256())
        )
        self.pem = signed.public_bytes(serialization.Encoding.PEM)
        self.file, self.key_file = stem.with_suffix(".crt"), stem.with_suffix(".key")
        self.file.write_bytes(self.pem + (b"" if issuer is self else issuer.pem))
        self.key_file.write_bytes(private_pem(self.key))
        self.env = {"TLS_CERT_FILE": self.file, "TLS_KEY_FILE": self.key_file}


@pytest.fixture
def authority(tmp_path):
    return Pair(tmp_path / "authority", "authority.example", is_authority=True)


def bundle(make_worker, pair, **env):
    worker = make_worker(REPORT_ADDR=None, ROUTER_API_KEY=KEY, **pair.env, **env)
    worker.router_url = worker.router_url.replace("http:", "https:")
    return worker


async def router_alone(make_worker, pair):
    router = bundle(make_worker, pair)
    router.spawn([*WORKERGATE, "router"])
    await until(lambda: is_listening(router.env["ROUTER_PORT"]), 60)
    return router


async def is_trusted(router, certificate=None, **trust):
    connector = control_plane_connector(RouterTrust(certificate, **trust))
    async with aiohttp.ClientSession(connector=connector) as http:
        try:
            async with http.get(f"{router.router_url}/health") as reply:
                return reply.status == 200
        except aiohttp.ClientConnectorCertificateError:
            return False


async def test_a_bundle_and_its_commands_work_with_a_certificate_for_another_name(
    make_worker, authority, tmp_path
):
    pair = Pair(tmp_path / "own", issuer=authority)
    pair.file.write_bytes(b"\xef\xbb\xbf" + pair.file.read_bytes().replace(b"\n", b"\r\n").strip())
    worker = bundle(make_worker, pair)
    (job := tmp_path / "job.json").write_text(json.dumps({"prompt": "a", "max_tokens": 2}))
    worker.spawn()

    for command in (
        ("ask", "--wait", 60, "--max-tokens", 2, "Hello"),
        ("job", "run", "/v1/completions", job),
        ("load", "-n", 1),
    ):
        result = await worker.command(*command)
        assert result.returncode == 0, result.stderr
    assert f"{worker.router_url} gives its public key" in (await worker.command("doctor")).stdout

    Pair(tmp_path / "own", issuer=authority)
    worker.service("router").kill()  # so that every service must connect anew
    result = await worker.command("ask", "--wait", 60, "--max-tokens", 2, "Hello")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("trust", ["SSL_CERT_FILE", "ROUTER_CERT_FILE"])
async def test_a_remote_worker_and_the_openai_client_reach_the_router(
    make_worker, authority, tmp_path, trust
):
    pair = Pair(tmp_path / "own", HOST, authority)
    router = await router_alone(make_worker, pair)
    worker = make_worker(REPORT_ADDR=router.router_url, USE_SSL="true", SCORE_GROUP="one")
    assert "name its authority in ROUTER_CA_FILE" in (await worker.command("doctor")).stdout
    trusted = authority if trust == "SSL_CERT_FILE" else pair
    (worker.directory / ".env").write_text(f"{trust}={trusted.file}")
    worker.spawn([*WORKERGATE, "up"])  # A fork would have read SSL_CERT_FILE already.
    await until(lambda: "the control plane knows" in worker.output(), 60)

    http = openai.DefaultAsyncHttpxClient(verify=ssl.create_default_context(cafile=authority.file))
    url = f"{router.router_url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http) as client:
        messages = [{"role": "user", "content": "Hello"}]
        answer = await client.chat.completions.create(model="stand-in", messages=messages)

    assert answer.choices[0].message.content
    ask = await asyncio.create_subprocess_exec(
        *(*WORKERGATE, "ask", "--max-tokens", "2", "Hello"),
        env=clean_environment({"ROUTER_URL": router.router_url, "ROUTER_API_KEY": KEY}),
        cwd=worker.directory,
    )
    assert await ask.wait() == 0


async def test_only_the_pinned_certificate_is_trusted_through_a_renewal(
    make_worker, authority, tmp_path, http
):
    pair = Pair(tmp_path / "own", issuer=authority)
    router = await router_alone(make_worker, pair)
    port = router.env["ROUTER_PORT"]

    with pytest.raises(aiohttp.ClientConnectionError):
        await http.get(f"http://{HOST}:{port}/health")
    check = "bash", CHECKOUT / "images/healthcheck.sh", str(port), "/pubkey/", "PUBLIC KEY"
    assert subprocess.call(check, env=clean_environment(pair.env)) == 0
    assert await is_trusted(router, pair.file)
    assert not await is_trusted(router, None)
    assert not await is_trusted(router, authority.file)
    refusal = pytest.raises(ssl.SSLCertVerificationError, match="belongs in ROUTER_CA_FILE")
    with socket.create_connection((HOST, port)) as plain, refusal:
        router_context(RouterTrust(authority.file)).wrap_socket(plain)
    assert not await is_trusted(router, Pair(tmp_path / "sibling", issuer=authority).file)

    for number in range(2):  # Two self-signed certificates have the same name.
        new = Pair(tmp_path / f"new{number}")
        for written in (new.pem[:200], new.pem):
            pair.file.write_bytes(written)
            assert await is_trusted(router, pair.file)
        assert not await is_trusted(router, new.file)
        pair.key_file.write_bytes(new.key_file.read_bytes())
        assert await is_trusted(router, new.file)
        assert await is_trusted(router, pair.file)
    assert "keeping the certificate in use" in router.output()


@pytest.mark.parametrize("trust", ["ROUTER_CA_FILE", "SSL_CERT_FILE"], ids=["private", "public"])
async def test_a_remote_worker_needs_no_news_of_a_renewal(make_worker, authority, tmp_path, trust):
    """These are the chart's settings. SSL_CERT_FILE stands in for the system's authorities."""
    router = await router_alone(make_worker, Pair(tmp_path / "own", issuer=authority))
    env = {trust: authority.file, "ROUTER_SERVER_NAME": "gateway.example"}
    worker = make_worker(REPORT_ADDR=router.router_url, **env)
    worker.spawn([*WORKERGATE, "up"])
    await until(lambda: "the control plane knows" in worker.output(), 60)

    Pair(tmp_path / "own", issuer=authority)
    router.kill()  # Every service must connect anew, and the router forgets the worker.
    router.spawn([*WORKERGATE, "router"])

    result = await router.command("ask", "--wait", 60, "--max-tokens", 2, "Hello")
    assert result.returncode == 0, result.stderr
    assert "CERTIFICATE_VERIFY_FAILED" not in worker.output()


async def test_only_the_authority_and_the_name_pass_through_renewals(
    make_worker, authority, tmp_path
):
    issuer = Pair(tmp_path / "issuer", "issuer.example", authority, is_authority=True)
    other = Pair(tmp_path / "other", "other.example", is_authority=True)
    router = await router_alone(make_worker, Pair(tmp_path / "own", issuer=issuer))
    (file := tmp_path / "ca.crt").write_bytes(issuer.pem)
    trust = {"authorities": file, "server_name": "gateway.example"}

    assert await is_trusted(router, **trust)
    assert await is_trusted(router, **trust | {"authorities": authority.file})
    assert not await is_trusted(router, authorities=file)
    assert not await is_trusted(router, server_name="gateway.example")
    with socket.create_connection((HOST, router.env["ROUTER_PORT"])) as plain:
        router_context(RouterTrust(**trust)).wrap_socket(plain, server_hostname=HOST).close()

    Pair(tmp_path / "own", issuer=issuer)
    assert await is_trusted(router, **trust)
    Pair(tmp_path / "own", "sibling.example", issuer)
    assert not await is_trusted(router, **trust)
    Pair(tmp_path / "own", issuer=other)
    assert not await is_trusted(router, **trust)

    Pair(tmp_path / "own", issuer=issuer)
    for written in (b"", other.pem[:200], b"\xef\xbb\xbf" + other.pem.replace(b"\n", b"\r\n")):
        file.write_bytes(written)  # The caller gets the new authority before the router does.
        assert await is_trusted(router, **trust)
    Pair(tmp_path / "own", issuer=other)
    assert await is_trusted(router, **trust)


async def test_a_file_that_cannot_be_used_is_named(make_worker, tmp_path):
    pair, other = Pair(tmp_path / "own"), Pair(tmp_path / "other")
    (half := tmp_path / "half.crt").write_bytes(pair.pem[:200])
    worker = bundle(make_worker, pair)

    for wrong in (tmp_path / "missing.crt", half, other.file):
        with pytest.raises(SetupError, match=f"TLS_CERT_FILE .*{wrong.name}"):
            CertificateFiles(wrong, pair.key_file)
    for command in (("up",), ("router",), ("ask", "Hello")):
        result = await worker.command(*command, TLS_CERT_FILE=half)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False)
        assert str(half) in result.stderr
    for wrong in (tmp_path / "missing.crt", half):
        with pytest.raises(SetupError, match=wrong.name):
            router_context(RouterTrust(authorities=wrong))


def test_only_our_own_router_is_pinned():
    tls = {"TLS_CERT_FILE": "/own.crt", "TLS_KEY_FILE": "/own.key"}

    def pinned(**env):
        return str(read_settings(tls | env).router_cert_file)

    assert pinned() == pinned(ROUTER_HOST="10.0.0.7") == "/own.crt"
    assert pinned(ROUTER_URL="https://router:8080") == "/own.crt"
    assert pinned(ROUTER_URL="https://far.example:8080") == "None"
    assert pinned(REPORT_ADDR="https://router:8080") == "None"
    assert pinned(ROUTER_CA_FILE="/ca.crt") == pinned(ROUTER_SERVER_NAME="a.example") == "None"
    with pytest.raises(SetupError, match="ROUTER_CERT_FILE trusts one certificate"):
        pinned(ROUTER_CERT_FILE="/own.crt", ROUTER_CA_FILE="/ca.crt")
    with pytest.raises(SetupError, match="use https://"):
        read_router_settings(tls | {"ROUTER_URL": "http://localhost:8080"})

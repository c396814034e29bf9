import contextlib
import datetime
import ipaddress
import socket
import ssl

import aiohttp
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.support.control_plane import signing_key
from tests.support.waiting import HOST, until


def write_certificate(path, days_left):
    """With its key. Returns a client's context that trusts it alone."""
    key, name = signing_key("tls"), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    valid = now - 9 * day, now + days_left * day
    draft = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *valid
    )
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
    pem = serialization.Encoding.PEM
    certificate = draft.add_extension(hosts, False).sign(key, hashes.SHA256()).public_bytes(pem)
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(private + certificate)
    return ssl.create_default_context(cadata=certificate.decode())


def with_tls(make_worker, pem, **env):
    worker = make_worker(USE_SSL="true", TLS_CERT_FILE=pem, TLS_KEY_FILE=pem, **env)
    worker.url = worker.url.replace("http:", "https:")
    return worker


def client(context):
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=context))


@pytest.mark.processes
async def test_an_expired_certificate_is_reported_until_its_file_is_renewed(
    make_worker, control_plane, tmp_path
):
    write_certificate(pem := tmp_path / "own.pem", days_left=-1)
    worker = with_tls(make_worker, pem)
    worker.spawn()
    assert "own.pem expired" in await until(control_plane.error)
    assert not any(status["max_perf"] for status in control_plane.statuses)

    async with client(write_certificate(pem, days_left=1)) as worker.http:
        await until(control_plane.is_ready)
        assert await worker.call() == 200


@pytest.mark.processes
async def test_stalled_handshakes_count_as_connections(make_worker, tmp_path):
    context = write_certificate(pem := tmp_path / "own.pem", days_left=1)
    worker = await with_tls(make_worker, pem, MAX_CONNECTIONS=20, HEADER_SECONDS=60).start()
    proxy = worker.service("proxy")

    async with client(context) as worker.http:
        assert await worker.call() == 200
        before = proxy.num_fds()
        with contextlib.ExitStack() as stalled:
            for _ in range(400):
                stalled.enter_context(socket.create_connection((HOST, worker.port)))
            assert await worker.call() == 200
            await until(lambda: proxy.num_fds() <= before + 20 + 2)

        async def serves_a_new_connection():
            async with client(context) as http, http.get(f"{worker.url}/ping") as reply:
                return reply.status == 200

        await until(serves_a_new_connection)

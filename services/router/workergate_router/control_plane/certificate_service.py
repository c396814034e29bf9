"""This service signs the workers' certificates, and gives the gateway the root to check them."""

import functools
import ssl
import time
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from aiohttp import web

from workergate.errors import SetupError
from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable
from workergate.http.errors import HttpError
from workergate.runtime.credentials import bearer, matches
from workergate.settings import RouterSettings
from workergate.settings import variables as var
from workergate_router.fleet.fleet import Fleet
from workergate_router.small_bodies import read_small_body

if TYPE_CHECKING:
    from workergate_router.control_plane.certificates import Authority

_ANY_ADDRESS = "0.0.0.0"  # what Vast's start script asks for


def hosts_to_certify(
    asked: set[str], *, caller: str, reported: set[str], has_token: bool
) -> set[str]:
    """Return a certificate's hosts. Without the master token, that is only the caller's address."""
    named = asked - {_ANY_ADDRESS}
    if has_token:
        return named if named and named == asked else named | reported | {caller}
    if others := named - {caller}:
        raise HttpError(
            401,
            f"a certificate for {', '.join(sorted(others))} needs the master token, "
            f"as `Authorization: Bearer TOKEN`; without it you get one for {caller} only",
        )
    return {caller}


class CertificateService:
    def __init__(
        self, settings: RouterSettings, master_token: str, fleet: Fleet, body_budget: BodyBudget
    ) -> None:
        self._body_budget = body_budget
        self._state_dir = settings.state_dir
        self._open_signing = settings.router_open_signing
        self._master_token = master_token
        self._fleet = fleet

    def routes(self) -> RouteTable:
        return {
            ("GET", "/static/jvastai_root.cer"): self._root,
            ("POST", "/api/v0/sign_cert"): self._sign,
        }

    @functools.cached_property
    def _authority(self) -> "Authority":
        """Load the authority late, for `cryptography` is large and many routers never need it."""
        from workergate_router.control_plane.certificates import Authority

        try:
            return Authority(self._state_dir)
        except SetupError as error:
            raise HttpError(500, str(error)) from None

    @functools.cached_property
    def client_context(self) -> ssl.SSLContext:
        """Trust our root, and the system's too, for a worker with a certificate of its own."""
        tls = ssl.create_default_context()
        tls.load_verify_locations(cadata=self._authority.root_pem.decode())
        return tls

    async def _root(self, _: RequestContext) -> web.Response:
        return _pem_reply(self._authority.root_pem)

    async def _sign(self, context: RequestContext) -> web.Response:
        request = context.request
        token = bearer(request)
        if (token or not self._open_signing) and not matches(token, self._master_token):
            raise HttpError(
                401,
                f"the master token is {'wrong' if token else 'missing'}; send what "
                "`workergate key --master-token` prints, as `Authorization: Bearer TOKEN`",
            )
        try:
            instance_id = var.whole(0)(request.query.get("instance_id", ""))
        except ValueError as advice:
            raise HttpError(400, f"the query needs instance_id, {advice}") from None
        csr = self._authority.read_request(await read_small_body(request, self._body_budget))
        hosts = hosts_to_certify(
            csr.hosts,
            caller=request.remote or "",
            reported=self._reported_hosts(instance_id),
            has_token=bool(token),
        )
        return _pem_reply(self._authority.certify(csr.public_key, instance_id, hosts))

    def _reported_hosts(self, instance_id: int) -> set[str]:
        return {
            host
            for worker in self._fleet.workers(time.monotonic())
            if worker.id == instance_id
            for url in (worker.status.url, worker.inner_url)
            if (host := urlsplit(url).hostname)
        }


def _pem_reply(pem: bytes) -> web.Response:
    return web.Response(body=pem, content_type="application/x-pem-file")

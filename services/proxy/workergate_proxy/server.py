"""The server opens the proxy's ports, once it has the certificate that they need."""

import asyncio
import functools
import logging

from workergate.http.dispatch import Dispatcher
from workergate.http.listener import Listeners
from workergate.http.tracing import Tracing
from workergate.profiles.schema import Profile
from workergate.runtime.service import freeze_startup_objects
from workergate.settings import LOOPBACK, Settings
from workergate_proxy.admission.readiness import CERTIFICATE, Readiness
from workergate_proxy.errors import ErrorReplies
from workergate_proxy.routing import Routes
from workergate_proxy.sessions.routes import SessionRoutes

log = logging.getLogger(__name__)


class Server:
    def __init__(
        self,
        *,
        settings: Settings,
        profile: Profile,
        readiness: Readiness,
        tracing: Tracing,
        errors: ErrorReplies,
        routes: Routes,
        sessions: SessionRoutes,
    ) -> None:
        self.listeners = Listeners(settings)
        self._settings = settings
        self._profile = profile
        self._readiness = readiness
        self._tracing = tracing
        self._errors = errors
        self._routes = routes
        self._sessions = sessions

    async def run(self) -> None:
        settings, listen = self._settings, self.listeners.listen
        certificate = None
        if settings.use_ssl:
            # The x509 library is large, and a worker without TLS does not need it.
            from workergate_proxy.tls.certificate import Certificate

            on_problem = functools.partial(self._readiness.record_problem, CERTIFICATE)
            certificate = Certificate(settings, on_problem)
            await certificate.obtain()

        # Programs on the instance end their sessions on two more ports, which have no TLS.
        end = Routes(self._tracing, {("POST", "/session/end"): self._sessions.end})
        host = settings.worker_host
        listen("WORKER_HTTP_PORT", host, settings.worker_http_port, self._dispatcher(end))
        if port := self._profile.release_port:
            release = Routes(self._tracing, {("POST", "/release"): self._sessions.release})
            listen("NULL_CONTROL_PORT", LOOPBACK, port, self._dispatcher(release))
        tls = (lambda: certificate.context) if certificate else None
        listen("WORKER_PORT", host, settings.worker_port, self._dispatcher(self._routes), tls)
        log.info("listening for %s as %s", self._profile.name, settings.worker_url)
        freeze_startup_objects()

        if certificate:
            await certificate.keep_fresh()
        self._readiness.record_problem(CERTIFICATE, "")
        await asyncio.Future()

    def _dispatcher(self, routes: Routes) -> Dispatcher:
        return Dispatcher("worker", routes.handle, self._errors.render)

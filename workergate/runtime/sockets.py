"""This module opens the services' listening sockets, and raises the limit on open files."""

import errno
import os
import resource
import socket
from pathlib import Path

from workergate.errors import SetupError

_BACKLOG = 4096


def listening_sockets(variable: str, host: str, port: int) -> list[socket.socket]:
    """Return a listening socket for each address family of `host`.

    The host `::` accepts IPv4 too. `variable` names the port's setting, for the error message.
    """
    opened: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, address in {entry[0]: entry[4] for entry in found}.items():
            try:
                both = host == "::" and socket.has_dualstack_ipv6()
                opened.append(
                    socket.create_server(
                        address, family=family, backlog=_BACKLOG, dualstack_ipv6=both
                    )
                )
            except OSError as error:
                # `localhost` may name an IPv6 address on a machine that has none.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
        if not opened:
            raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
    except OSError as error:
        for each in opened:
            each.close()
        raise SetupError(
            f"cannot listen on {host}:{port} ({error.strerror}); free the port or change {variable}"
        ) from None
    for each in opened:
        each.setblocking(False)
    return opened


def private_socket(path: str) -> socket.socket:
    """Return a listening Unix socket that only this user can reach. It replaces any older one."""
    Path(path).unlink(missing_ok=True)
    listening = socket.socket(socket.AF_UNIX)
    try:
        listening.bind(path)
        Path(path).chmod(0o600)  # nobody can connect before `listen`
        listening.listen(_BACKLOG)
    except OSError:
        listening.close()
        raise
    listening.setblocking(False)
    return listening


def raise_descriptor_limit() -> int:
    """Raise the limit on open files as far as is allowed, and return the new limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most

"""The real nginx on a free port."""

import contextlib
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.waiting import HOST, free_port, is_listening, until

KEEP_FOR_EVER = "keepalive_requests 100000000;"


@dataclass
class Nginx:
    url: str
    pid: int


@contextlib.asynccontextmanager
async def nginx(locations, upstream=""):
    port = free_port()
    temporary = "".join(
        f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr;
            events {{ worker_connections 8192; }}
            http {{
                access_log off; {KEEP_FOR_EVER} client_max_body_size 0;
                {temporary} {upstream}
                server {{ listen {HOST}:{port} backlog=4096; {locations} }}
            }}""")
        with subprocess.Popen(["nginx", "-p", directory, "-c", "nginx.conf"]) as process:
            try:
                await until(lambda: is_listening(port))
                yield Nginx(f"http://{HOST}:{port}", process.pid)
            finally:
                process.kill()

"""Redis 6.0, the oldest that is supported: Ubuntu 22.04 has it, and so most Vast instances do."""

import shlex
import shutil
from pathlib import Path

from scripts.cache import cached_directory, run, say
from scripts.programs import system_program

_LIBRARIES = ("atomic", "crypto", "jemalloc", "lua*", "lzf", "ssl")  # the rest are this machine's


def old_redis_folder() -> Path:
    """A folder to put first on PATH. The programs are Debian 11's, unpacked and not installed."""

    def unpack(directory: Path) -> None:
        say("Unpacking Redis 6.0 from Debian 11")
        root, libraries, programs = directory / "root", directory / "lib", directory / "bin"
        libraries.mkdir(parents=True)
        programs.mkdir()
        options = ("--mode=chrootless", "--variant=extract", "--include=redis-tools")
        run(system_program("mmdebstrap"), *options, "bullseye", root)
        for name in _LIBRARIES:
            for library in root.glob(f"usr/lib/*/lib{name}.so.*"):
                shutil.copy(library, libraries)
        for name in ("redis-server", "redis-check-aof"):
            # One program, which goes by the name that it is called with.
            shutil.copy(root / "usr/bin/redis-check-aof", libraries / name)
            words = shlex.join([f"LD_LIBRARY_PATH={libraries}", str(libraries / name)])
            (programs / name).write_text(f'#!/bin/sh\nexec env {words} "$@"\n')
            (programs / name).chmod(0o755)
        shutil.rmtree(root)

    return cached_directory("redis-6.0", unpack) / "bin"

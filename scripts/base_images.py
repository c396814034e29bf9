"""Stand-ins for upstream images, built on this machine for when no registry answers.

Each is a minimal Debian with the upstream image's programs, paths, users and entrypoint. They
trust the certificate authorities that this machine adds, so builds on them can download too.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from scripts.cache import locked, run, say
from scripts.programs import LLAMA_CPP, conda_environment, system_program

_LOCAL_AUTHORITIES = "/usr/local/share/ca-certificates"
_ALL_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_APT_INSTALL = (
    "RUN apt-get update && DEBIAN_FRONTEND=noninteractive "
    "apt-get install --yes --no-install-recommends {} && rm -rf /var/lib/apt/lists/*"
)
# A third of the size: the linked libraries, and of MKL only what an AVX2 or older CPU loads.
_MKL_PARTS = ("core", "intel_lp64", "gnu_thread", "def", "avx2")


def _image(name: str, recipe: object, build: Callable[[str], object]) -> str:
    """Builds once for each recipe."""
    tag = f"workergate-stand-in/{name}:{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    with locked(f"image-{name}"):
        if not run("docker", "image", "ls", "--quiet", tag):
            say(f"Building the stand-in image {tag}")
            build(tag)
    return tag


def derived_image(
    name: str, base: str, *steps: str, fill_context: Callable[[Path], object] | None = None
) -> str:
    """The tag of a stand-in made of Dockerfile `steps`. `fill_context` adds the files to copy."""
    dockerfile = "\n".join((f"FROM {base}", *steps))

    def build(tag: str) -> None:
        with tempfile.TemporaryDirectory() as context:
            if fill_context:
                fill_context(Path(context))
            Path(context, "Dockerfile").write_text(dockerfile)
            run("docker", "build", "--force-rm", "--tag", tag, context)

    return _image(name, dockerfile, build)


def debian_image() -> str:
    """A shell, apt and curl."""
    options = [
        "--variant=apt",
        "--include=ca-certificates,curl",
        "--dpkgopt=force-unsafe-io",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
    ]
    if Path(_LOCAL_AUTHORITIES).is_dir():
        options += [
            f'--setup-hook=mkdir -p "$1{_LOCAL_AUTHORITIES}"',
            f"--setup-hook=sync-in {_LOCAL_AUTHORITIES} {_LOCAL_AUTHORITIES}",
        ]
    environment = (
        "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "
        f"SSL_CERT_FILE={_ALL_AUTHORITIES} PIP_CERT={_ALL_AUTHORITIES}"
    )

    def build(tag: str) -> None:
        with tempfile.TemporaryDirectory() as directory:
            archive = Path(directory, "root.tar")
            run(system_program("mmdebstrap"), *options, "bookworm", archive)
            run("docker", "import", "--change", environment, archive, tag)

    return _image("debian", (options, environment), build)


def python_image() -> str:
    """For `python:3.11-slim`: `python`, `python3` and `venv`, which brings pip."""
    return derived_image(
        "python", debian_image(), _APT_INSTALL.format("python3-venv python-is-python3")
    )


def redis_image() -> str:
    """For `redis:7`."""
    return derived_image(
        "redis",
        debian_image(),
        _APT_INSTALL.format("redis-server") + " && install -d -o redis -g redis /data",
        "WORKDIR /data",
        'CMD ["redis-server"]',
    )


def promtool_image() -> str:
    return derived_image("promtool", debian_image(), _APT_INSTALL.format("prometheus"))


def llama_image() -> str:
    """For `llama.cpp:server`, with the real engine. Like upstream's, it has no Python."""
    prefix = conda_environment(LLAMA_CPP)

    def copy_engine(context: Path) -> None:
        server = prefix / "bin/llama-server"
        linked = [Path(word) for word in run("ldd", server).split() if word.startswith(str(prefix))]
        loaded = [file for part in _MKL_PARTS for file in prefix.glob(f"lib/libmkl_{part}.so.*")]
        (context / "app").mkdir()
        for file in (server, *linked, *loaded):
            shutil.copy(file, context / "app" / file.name)

    return derived_image(
        "llama",
        debian_image(),
        f"# {LLAMA_CPP} {_MKL_PARTS}",
        "COPY app /app",
        "ENV LLAMA_ARG_HOST=0.0.0.0 LD_LIBRARY_PATH=/app MKL_ENABLE_INSTRUCTIONS=AVX2",
        "ENV LLAMA_ARG_FLASH_ATTN=off",  # in this build it slows sharply as the context grows
        "WORKDIR /app",
        'ENTRYPOINT ["/app/llama-server"]',
        fill_context=copy_engine,
    )

"""This module says where a worker's and a fleet's jobs are kept, and so configures the service."""

from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from workergate.bus.redis_bus import FORMAT_VERSION
from workergate.errors import SetupError
from workergate.jobs.messages import ServiceConfig
from workergate.settings import MB, RouterSettings, Settings

RECORDS = "records"  # the part of a storage that has one blob for each job
RELEASED_FOLDER = "jobs.v1"  # release ad80151 kept a worker's jobs here


def worker_config(settings: Settings) -> ServiceConfig:
    # The worker's id is not in the prefix, because the jobs outlast a change of that id.
    prefix, storage = f"workergate:v{FORMAT_VERSION}:", settings.state_dir / "worker-jobs.v1"
    config = _config(
        settings, ("jobs.sock", "proxy.sock"), settings.redis_url, prefix, str(storage)
    )
    return replace(config, worker_name=settings.redis_namespace)


def fleet_config(
    settings: RouterSettings, redis_url: str, prefix: str, fleet: str
) -> ServiceConfig:
    storage = settings.job_storage or str(settings.state_dir)
    if storage.startswith("s3://") and not find_spec("obstore"):
        raise SetupError("JOB_STORAGE is on S3, which needs `pip install 'workergate[s3]'`")
    if storage != "redis":
        storage = f"{storage}/fleet-jobs.v1/{fleet}"
    config = _config(settings, ("fleet.sock", "gate.sock"), redis_url, prefix, storage)
    keys = settings.job_storage_access_key, settings.job_storage_secret_key
    if any(keys) and not all(keys):
        raise SetupError("set both JOB_STORAGE_ACCESS_KEY and JOB_STORAGE_SECRET_KEY, or neither")
    return replace(config, storage_keys=keys if all(keys) else None)


def in_use_key(config: ServiceConfig) -> str:
    """Return the key of a sorted set that exists while Redis has jobs or deliveries."""
    return f"{config.key_prefix}jobs:in-use"


def has_files(config: ServiceConfig) -> bool:
    """Return whether a folder of this machine holds jobs. This blocks."""
    folders = [Path(config.storage, RECORDS)] if config.storage.startswith("/") else []
    if not config.is_fleet:
        folders.append(Path(config.state_dir, RELEASED_FOLDER))
    return any(path.is_file() for folder in folders for path in folder.rglob("*"))


def _config(
    settings: Settings | RouterSettings,
    sockets: tuple[str, str],
    redis_url: str,
    prefix: str,
    storage: str,
) -> ServiceConfig:
    return ServiceConfig(
        socket=str(settings.state_dir / sockets[0]),
        front_socket=str(settings.state_dir / sockets[1]),
        is_fleet=isinstance(settings, RouterSettings),
        redis_url=redis_url,
        key_prefix=prefix,
        storage=storage,
        state_dir=str(settings.state_dir),
        max_jobs=settings.max_jobs,
        max_bytes=settings.job_storage_mb * MB,
        keep_s=settings.job_keep_seconds,
        allowed_hosts=settings.job_allowed_hosts,
        engine_key=settings.engine_api_key if isinstance(settings, Settings) else "",
        log_level=settings.log_level,
        log_format=settings.log_format,
    )

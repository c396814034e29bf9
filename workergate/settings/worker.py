"""The worker's settings, which its services and its profile's hooks are given.

None leaves the choice to the profile, which `load_profile` merges these into.
"""

from pathlib import Path
from typing import Annotated

from workergate.settings import variables as var
from workergate.settings.router import RouterSettings
from workergate.settings.service import LOOPBACK, ServiceSettings

REDIS_SOCKET = "redis.sock"

_BENCHMARK_BUDGET_S = 60


class Settings(ServiceSettings, frozen=True, kw_only=True):
    # The engine
    backend: Annotated[str, str.lower] = ""
    engine_profile: Annotated[Path | None, var.path] = None
    model_server_url: Annotated[str | None, var.url] = None
    model_log: Annotated[Path | None, var.path] = None
    rotate_model_log: Annotated[bool, var.flag] = False
    model_health_endpoint: Annotated[str | None, var.route_or_url] = None
    model_load_log_msg: Annotated[tuple[str, ...] | None, var.lines] = None
    model_error_log_msgs: Annotated[tuple[str, ...] | None, var.lines] = None
    model_info_log_msgs: Annotated[tuple[str, ...] | None, var.lines] = None
    engine_api_key: Annotated[str, var.secret] = ""
    engine_metrics_key: Annotated[str, var.secret] = ""
    openai_routes: Annotated[tuple[str, ...] | None, var.commas(var.route)] = None
    comfy_model: Annotated[str | None, var.choice("sd3", "flux")] = None
    s3_bucket_name: Annotated[str, str] = ""
    null_control_port: Annotated[int | None, var.port] = None
    backend_health_url: Annotated[str | None, var.url] = None
    loading_seconds: Annotated[float | None, var.positive] = None
    stall_seconds: Annotated[float | None, var.positive] = None
    restart_seconds: Annotated[float, var.not_negative] = 120
    probe_seconds: Annotated[float, var.positive] = 5

    # A worker.py of the vastai package, in place of a profile
    worker_file: Annotated[Path | None, var.path] = None
    worker_repo: Annotated[str, str] = ""
    worker_ref: Annotated[str, str] = ""
    worker_profile: Annotated[str, str] = ""  # a profile in that repository, to serve instead
    worker_python: Annotated[str, var.program] = ""

    # The benchmark
    workload_mode: Annotated[str, var.choice("measured", "requested")] = "measured"
    benchmark_mode: Annotated[str, var.choice("sweep", "fixed")] = "sweep"
    benchmark_seconds: Annotated[float | None, var.positive] = None
    benchmark_route: Annotated[str | None, var.route] = None
    benchmark_embed_chars: Annotated[int, var.whole(1)] = 600
    benchmark_speech_voice: Annotated[str, str] = ""
    benchmark_json_path: Annotated[Path | None, var.path] = None
    benchmark_test_width: Annotated[int, var.whole(1)] = 512
    benchmark_test_height: Annotated[int, var.whole(1)] = 512
    benchmark_test_steps: Annotated[int, var.whole(1)] = 20
    score_group: Annotated[str, str.lower] = ""

    # Admission
    max_queue_time: Annotated[float | None, var.not_negative] = None
    max_concurrency: Annotated[int | None, var.whole(1)] = None
    max_sessions: Annotated[int | None, var.whole(0)] = None
    on_close_routes: Annotated[tuple[str, ...] | None, var.commas(var.route)] = None
    slo_ttft_seconds: Annotated[float | None, var.positive] = None
    target_waiting: Annotated[float | None, var.not_negative] = None
    kv_ceiling: Annotated[float | None, var.share] = None

    # The control plane
    report_addr: Annotated[tuple[str, ...], var.commas(var.url)]
    report_to_all: Annotated[bool, var.flag] = False
    container_id: Annotated[int, var.whole(0)]
    protocol_version: Annotated[str, var.choice("1.1.0", "0.2.0")] = "1.1.0"
    unsecured: Annotated[bool, var.flag] = False
    max_ticket_bytes: Annotated[int, var.whole(1)] = 8192
    force_update_file: Annotated[Path, var.path] = Path("/.force_update")

    # Listeners
    worker_host: Annotated[str, var.host]
    worker_port: Annotated[int, var.port]
    worker_http_port: Annotated[int, var.port]
    worker_inner_url: Annotated[str | None, var.url] = None
    public_ipaddr: Annotated[str, var.host]
    use_ssl: Annotated[bool, var.flag]
    sign_cert_url: Annotated[str, var.url]
    status_host: Annotated[str, var.host] = LOOPBACK
    status_published_host: Annotated[str, var.host] = ""  # empty: it is STATUS_HOST
    status_port: Annotated[int, var.port] = 9300

    # Accounting
    redis_url: Annotated[str, var.redis_url]
    max_held_requests: Annotated[int, var.whole(1)] = 200_000
    max_backlog_requests: Annotated[int, var.whole(1)] = 1_000_000

    # These are worked out from the variables above.
    worker_url: str
    bundled_router: RouterSettings | None  # None if the worker reports to another control plane
    bundled_redis: bool
    in_a_pod: bool = False  # the worker is one of a Kubernetes fleet, and its disk goes with it
    redis_namespace: str = ""  # tells apart the workers that share a Redis

    @property
    def benchmark_budget_s(self) -> float:
        return self.benchmark_seconds or _BENCHMARK_BUDGET_S

    @property
    def serves_on_first_score(self) -> bool:
        """Return whether a new worker may serve before its full benchmark.

        A latency target needs the whole curve. Traffic corrects no score in the `requested` mode,
        and a hosted file says itself how it is measured.
        """
        wants_all = self.benchmark_seconds or self.slo_ttft_seconds or self.hosts_a_file
        return not wants_all and (self.benchmark_mode, self.workload_mode) == ("sweep", "measured")

    @property
    def hosts_a_file(self) -> bool:
        return bool(self.worker_file or self.worker_repo)

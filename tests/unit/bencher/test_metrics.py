import asyncio

import pytest
from aiohttp import web

from tests.support.server import StandInServer
from workergate.profiles.loader import load_profile
from workergate.settings import read_settings
from workergate_bencher.engine.metrics import MetricsError, Reading, parse_metrics, read_metrics


def configured(backend, **env):
    settings = read_settings({"BACKEND": backend, "MODEL_NAME": "m", "STATE_DIR": "/s"} | env)
    return load_profile(settings), settings


@pytest.mark.parametrize(
    ("backend", "page", "expected"),
    [
        (
            "vllm",
            'vllm:num_requests_waiting{engine="0"} 2\nvllm:num_requests_waiting{engine="1"} 3\n'
            'vllm:num_requests_waiting_by_reason{reason="x"} 50\n'
            'vllm:kv_cache_usage_perc{engine="0"} 0.2\nvllm:kv_cache_usage_perc{engine="1"} 0.7\n'
            'vllm:gpu_cache_usage_perc{engine="0"} 0.9\n',
            Reading(waiting=5, kv_usage=0.7),
        ),
        ("sglang", "sglang_token_usage 0.4\r\n", Reading(kv_usage=0.4)),
        ("vllm", "vllm:num_requests_running 0\nvllm:num_requests_waiting NaN", Reading(running=0)),
        (
            "sglang",
            'sglang:num_running_reqs{dp_rank="0",tp_rank="0"} 4\n'
            'sglang:num_running_reqs{dp_rank="0",tp_rank="1"} 4\n'
            'sglang:num_running_reqs{dp_rank="1",tp_rank="0"} 1\n',
            Reading(running=5),
        ),
        (
            "llama",
            "# TYPE llamacpp:n_decode_total counter\nllamacpp:n_decode_total 276\n"
            "llamacpp:requests_processing 4\nllamacpp:requests_deferred 1\n",
            Reading(waiting=1, running=4, progress=276),
        ),
        ("wan", '{"preprocess_queue_size": 1, "generation_queue_size": 2}', Reading(waiting=3)),
    ],
)
def test_series_are_combined_as_fits_and_missing_ones_are_not_zero(backend, page, expected):
    assert parse_metrics(page, configured(backend)[0].metrics) == expected


class MetricsPage(StandInServer):
    def __init__(self, status, page):
        super().__init__()
        self.status, self.page, self.keys = status, page, []

    def routes(self):
        return [web.get("/metrics", self.answer)]

    async def answer(self, request):
        self.keys.append(request.headers.get("Authorization"))
        return web.Response(status=self.status, text=self.page)


@pytest.mark.parametrize(
    ("status", "page", "env", "cause"),
    [
        (401, "", {}, "no key was given"),
        (401, "", {"ENGINE_API_KEY": "k"}, "key was refused; correct ENGINE_API_KEY"),
        (403, "", {"ENGINE_METRICS_KEY": "k"}, "key was refused; correct ENGINE_METRICS_KEY"),
        (501, "", {}, "switched off.*--metrics"),
        (404, "", {}, "switched off"),
        (200, "python_info 1\n", {}, "no engine metrics"),
        (200, 'vllm:num_requests_running{a="b"} 1\n', {}, r"another engine's names \(vllm\)"),
        (200, "llamacpp:renamed 1\n", {}, "spells them differently"),
        (200, "llamacpp:requests_deferred many\n", {}, "not in Prometheus's text format"),
        (200, '{"detail": "?"}', {}, "JSON without"),
        (503, "", {}, "loading"),
    ],
)
async def test_causes_of_unreadable_metrics_are_told_apart(status, page, env, cause):
    async with MetricsPage(status, page) as server:
        with pytest.raises(MetricsError, match=cause):
            await asyncio.to_thread(
                read_metrics, *configured("llama", MODEL_SERVER_URL=server.url, **env)
            )


async def test_metrics_key_is_sent_in_place_of_the_engines():
    keys = {"ENGINE_API_KEY": "engine", "ENGINE_METRICS_KEY": "metrics"}
    async with MetricsPage(200, "llamacpp:requests_deferred 1\n") as server:
        await asyncio.to_thread(
            read_metrics, *configured("llama", MODEL_SERVER_URL=server.url, **keys)
        )

    assert server.keys == ["Bearer metrics"]


def test_closed_port_is_named():
    url = MetricsPage(200, "").url

    with pytest.raises(MetricsError, match=f"{url}/metrics does not answer"):
        read_metrics(*configured("llama", MODEL_SERVER_URL=url))

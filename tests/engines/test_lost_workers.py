"""No client notices that real workers and engines are killed again and again."""

import pytest

from tests.support.real_engines import Llama, Vllm
from tests.support.strikes import stream_through_strikes


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("backend", "engine_class", "streams"), [("llama", Llama, 200), ("vllm", Vllm, 8)]
)
async def test_streams_outlive_their_workers(
    state_dir, http, make_worker, anthropic, backend, engine_class, streams
):
    engines = engine_class(), engine_class()
    await stream_through_strikes(
        state_dir, http, make_worker, anthropic, engines, streams, BACKEND=backend
    )

"""The short form of tests/engines/test_lost_workers.py."""

import pytest

from tests.support.real_engines import Llama
from tests.support.strikes import stream_through_strikes


@pytest.mark.timeout(600)
async def test_real_streams_outlive_a_worker_and_an_engine(state_dir, http, make_worker, anthropic):
    engines = Llama(), Llama()
    await stream_through_strikes(
        state_dir, http, make_worker, anthropic, engines, 8, BACKEND="llama"
    )

"""These tests run the services inside their own loop, unless they have the `processes` mark."""

import pytest
import uvloop

from tests.support.in_process import InProcessWorker
from tests.support.worker import Worker


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}  # which the services always run on


@pytest.fixture
def worker_class(request):
    return Worker if request.node.get_closest_marker("processes") else InProcessWorker

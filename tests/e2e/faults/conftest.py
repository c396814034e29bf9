import time

import pytest

from tests.e2e.faults.bundle import SERVICES, Bundle
from tests.e2e.faults.traffic import Traffic


@pytest.fixture(scope="session")
def bundle():
    """Shared, so each test also shows that the one before it left a working bundle."""
    bundle = Bundle()
    try:
        bundle.up()
        yield bundle
    finally:
        bundle.remove()


@pytest.fixture
async def traffic(bundle, http):
    """Running against a ready worker. The services' output is shown if the test fails."""
    traffic, began = Traffic(bundle, http), int(time.time())
    try:
        await traffic.start()
        yield traffic
    finally:
        traffic.cancel()
        for service in SERVICES:
            print(bundle.container(service).logs(since=began, tail=40).decode(errors="replace"))

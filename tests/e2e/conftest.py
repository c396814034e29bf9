import os

import pytest

from scripts.programs import docker_runs

# The first test of a file may have to build its images.
TIMEOUT_S = 600
# The slowest files go first, so that none of them runs alone at the end.
FIRST = {"test_engine_images.py", "test_real_engine_images.py", "test_tutorial.py"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)
    for item in items:
        if item.get_closest_marker("docker"):
            item.add_marker(pytest.mark.timeout(TIMEOUT_S))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("docker") and not docker_runs():
        if os.environ.get("REQUIRE_DOCKER"):
            pytest.fail("no Docker engine answers, and REQUIRE_DOCKER is set")
        pytest.skip("no Docker engine answers, so the container tests are skipped")

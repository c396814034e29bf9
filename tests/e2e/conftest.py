import os

import pytest

from scripts.programs import docker_runs

# The first test of a file may have to build its images.
TIMEOUT_S = 600
# The tests that use one of these fixtures share its containers, so one process runs them all.
SHARED = {"bundle", "stack"}
# These come next, because they are slow and must not be the ones left at the end.
SLOW_FILES = {"test_stock_template.py", "test_tutorial.py", "test_real_engine_images.py"}


def start_order(item):
    return (
        SHARED.isdisjoint(item.fixturenames),
        item.path.name not in SLOW_FILES,
        not item.get_closest_marker("docker"),
    )


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook
def pytest_collection_modifyitems(items):
    items.sort(key=start_order)
    for item in items:
        for fixture in SHARED.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))
        if item.get_closest_marker("docker"):
            item.add_marker(pytest.mark.timeout(TIMEOUT_S))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("docker") and not docker_runs():
        if os.environ.get("REQUIRE_DOCKER"):
            pytest.fail("no Docker engine answers, and REQUIRE_DOCKER is set")
        pytest.skip("no Docker engine answers, so the container tests are skipped")

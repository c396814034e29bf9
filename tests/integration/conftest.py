import os


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # Linux shares the CPU evenly among sessions, and each service has its own. In one session,
        # all of xdist's processes and their stand-ins would get only one such share.
        os.setsid()

"""In every way to run, the job service is a child of the service that needs it."""

import os

import msgspec

from workergate.jobs.messages import CONFIG_VARIABLE, ServiceConfig
from workergate.runtime.children import python_command, without_worker_secrets
from workergate.runtime.supervised import Child


def job_service_process(config: ServiceConfig) -> Child:
    # The last word does nothing but name the process in a list of processes.
    command = [*python_command("workergate_jobs.main"), "jobs"]
    given = {CONFIG_VARIABLE: msgspec.json.encode(config).decode()}
    return Child("the job service", command, environment=without_worker_secrets(os.environ) | given)

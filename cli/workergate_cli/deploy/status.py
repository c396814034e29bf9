"""This module describes an endpoint on Vast, for `workergate status --endpoint`."""

from msgspec import Struct

from workergate.runtime.logs import printable
from workergate_cli.deploy.account import Worker
from workergate_cli.deploy.api import Vast
from workergate_cli.deploy.plan import version_of
from workergate_cli.teams.table import table


class EndpointStatus(Struct):
    name: str
    deployed_version: str  # This is empty for an endpoint that `deploy` did not make.
    workers: list[Worker]

    def describe(self) -> str:
        heading = f"Endpoint {self.name}"
        if self.deployed_version:
            heading += f", last deployed as {printable(self.deployed_version)}"
        if not self.workers:
            return f"{heading}\nIt has no workers."
        rows = (
            (str(w.id), w.state, w.gpu_name or "-", _number(w.cur_load), _number(w.measured_perf))
            for w in self.workers
        )
        return f"{heading}\n{table(('Worker', 'State', 'GPU', 'Load', 'Score'), rows, range(3, 5))}"


async def fetch_endpoint_status(vast: Vast, name: str) -> EndpointStatus:
    endpoint = await vast.endpoint_named(name)
    version = version_of((await vast.account()).template_in_use(endpoint))
    return EndpointStatus(name, version, await vast.workers(endpoint["id"]))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"

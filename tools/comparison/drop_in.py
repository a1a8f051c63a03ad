"""The table of the drop-in: one binary on ucr, on UCX and on its MPI's own shared memory."""

import re
from dataclasses import dataclass, field
from typing import Literal

from .cases import DROP_IN_ROWS, Setup
from .rounds import Results
from .runners import (
    MPICH_OVER_UCX,
    OPEN_MPI_OVER_UCX,
    OPEN_MPI_SM,
    UCR,
    Command,
    Machine,
    RunError,
    Runner,
    UcxPerftest,
    mpich,
    open_mpi,
)
from .tables import HEADING, markdown, row_cells

Library = Literal["ucr", "ucx", "own-sm"]
NAMES: dict[Library, str] = {"ucr": UCR, "ucx": "UCX", "own-sm": "own shared memory"}
REPORT = re.compile(
    r"^ucr: process \d+ sent bytes:.* mm=(\d+) cma=(\d+).* received:.* mm=(\d+) cma=(\d+)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class UcrRun:
    """Puts ucr in the place of UCX."""

    machine: Machine

    @property
    def command(self) -> Command:
        return [self.machine.workspace.ucr_run, "--traffic"]

    def verify(self, errors: str, least_bytes: int) -> None:
        verify_traffic(errors, least_bytes)


def verify_traffic(errors: str, least_bytes: int) -> None:
    """A client that takes another path says nothing, and its figure would pass for ucr's."""
    reports = [[int(count) for count in found] for found in REPORT.findall(errors)]
    # A direct put counts only as sent, and a direct get only as received.
    carried = max(sum(sum(it[:2]) for it in reports), sum(sum(it[2:]) for it in reports))
    if len(reports) < 2 or carried < least_bytes:
        raise RunError(
            f"ucr did not carry the run: {len(reports)} processes reported {carried} bytes "
            f"on shared memory, of at least {least_bytes}:\n{errors}"
        )


@dataclass
class Clients:
    """Runs each setup's client on one library."""

    machine: Machine
    library: Library
    runners: dict[str | None, Runner] = field(init=False)

    def __post_init__(self) -> None:
        machine = self.machine
        if self.library == "own-sm":
            self.runners = {"ompi": open_mpi(machine, OPEN_MPI_SM), "mpich": mpich(machine, {})}
            return
        wrapper = UcrRun(machine) if self.library == "ucr" else None
        self.runners = {
            "ompi": open_mpi(machine, OPEN_MPI_OVER_UCX, wrapper=wrapper),
            "mpich": mpich(machine, MPICH_OVER_UCX, wrapper=wrapper),
            "ucx_perftest": UcxPerftest(machine, wrapper=wrapper),
        }

    @property
    def name(self) -> str:
        return NAMES[self.library]

    def supports(self, setup: Setup, size: int) -> bool:
        # Neither MPI's own shared memory works between containers.
        return setup.client in self.runners and (setup.place == "host" or self.library != "own-sm")

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        return self.runners[setup.client].run(setup, sizes, seconds)


def table(results: Results, keys: list[str]) -> str:
    return markdown([HEADING, *(row_cells(results, DROP_IN_ROWS[key]) for key in keys)])

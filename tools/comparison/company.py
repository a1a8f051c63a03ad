"""The table of company: ucr among others, against the pair alone and against UCX among the same."""

from dataclasses import dataclass, replace

from .cases import ALONE_BOUND, COMPANIES, LATENCY, RATE, STRETCHES, UCX_BOUND, Case, Setup
from .ratios import against
from .rounds import Results
from .runners import UCR, Command, Machine, Ucr, best_times
from .tables import bounded, figure, markdown

ALONE, UCX = "ucr alone", "UCX"
BOUNDS = {ALONE: ALONE_BOUND, UCX: UCX_BOUND}
SIZE = 8


@dataclass(frozen=True)
class Alone:
    """Runs without the company, so that the reference is measured next to every row."""

    ucr: Ucr
    name: str = ALONE

    def supports(self, setup: Setup, size: int) -> bool:
        return setup.company != COMPANIES["none"]

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        return self.ucr.run(replace(setup, company=COMPANIES["none"]), sizes, seconds)


@dataclass(frozen=True)
class UcxInCompany:
    machine: Machine
    name: str = UCX

    def supports(self, setup: Setup, size: int) -> bool:
        return setup.test == "latency"

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        (size,) = sizes
        counts = (setup.company or COMPANIES["none"]).counts().values()
        program: Command = [self.machine.workspace.output / "ucx_company", seconds]
        return best_times([*program, *self.machine.cpus, size, STRETCHES[setup.test], *counts])


def cases(key: str) -> list[Case]:
    """The latency and the message rate in one company."""
    return [(replace(setup, company=COMPANIES[key]), SIZE) for setup in (LATENCY, RATE)]


def table(results: Results, keys: list[str]) -> str:
    heading = ["Company", "8 B latency", "Time against alone", "8 B rate", "Time against alone"]
    rows = [[*heading, "UCX's latency", "Time against UCX"]]
    for key in keys:
        latency, rate = cases(key)
        rows.append([COMPANIES[key].title])
        for case, shown, reference in (
            (latency, UCR, ALONE),
            (rate, UCR, ALONE),
            (latency, UCX, UCX),
        ):
            ratio = against(reference, results[case])
            rows[-1] += [figure(*case, results[case].get(shown)), bounded(ratio, BOUNDS[reference])]
    return markdown(rows)

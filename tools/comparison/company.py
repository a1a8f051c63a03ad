"""The table of company: ucr among others, against the pair alone and against UCX among the same."""

from dataclasses import dataclass, replace

from .cases import ALONE_REACH, COMPANIES, LATENCY, RATE, STRETCHES, UCX_REACH, Case, Setup
from .ratios import against
from .rounds import Results
from .runners import UCR, Command, Machine, Ucr, best_times
from .tables import bounded, figure, markdown

ALONE, UCX = "ucr alone", "UCX"
TARGETS = {ALONE: ALONE_REACH, UCX: UCX_REACH}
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
    rows = [[*heading, "UCX's latency", "Time against UCX", "Missed"]]
    for key in keys:
        latency, rate = cases(key)
        cells, missed, judged = [COMPANIES[key].title], [], False
        for name, case, shown, reference, reach in (
            ("latency", latency, UCR, ALONE, ALONE_REACH),
            ("rate", rate, UCR, ALONE, ALONE_REACH),
            ("UCX", latency, UCX, UCX, UCX_REACH),
        ):
            times = results[case]
            ratio = against(reference, times)
            cells += [figure(*case, times.get(shown)), bounded(ratio)]
            judged |= ratio is not None
            if ratio and not ratio.reaches(reach):
                missed.append(name)
        rows.append([*cells, (", ".join(missed) or "none") if judged else "-"])
    return markdown(rows)

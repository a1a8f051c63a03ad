"""The table of the shared memory that fully connected ranks hold."""

import json

from .cases import FOOTPRINT_RANKS, FOOTPRINT_REACH_MIB, FOOTPRINT_SIZE, size_name
from .rounds import Samples
from .runners import Command, RunError, Ucr, output, started
from .tables import digits, markdown


def table(ucr: Ucr, counts: list[int], samples: Samples) -> str:
    """Runs once for each number of ranks, and tabulates. Failures are counted in `samples`."""
    rows = [["Ranks", "Each pair exchanges", "Host's growth", "Mapped", "Target", "Reached"]]
    for ranks in counts:
        test: Command = ["shared_memory", "-n", ranks, "--sizes", FOOTPRINT_SIZE, "-c"]
        try:
            with started([ucr.program, *test, "--format", "json"]) as child:
                (result,) = json.loads(output(child))["results"]
        except RunError as error:
            samples.fail(f"shared_memory with {ranks} ranks", error)
            continue
        figures = [result["host_mib"], result["mapped_mib"]]
        verdict = "yes" if max(figures) < FOOTPRINT_REACH_MIB else "no"
        target = [f"{FOOTPRINT_REACH_MIB} MiB", verdict] if ranks == FOOTPRINT_RANKS else ["-", "-"]
        shown = (f"{digits(figure)} MiB" for figure in figures)
        rows.append([str(ranks), size_name(FOOTPRINT_SIZE), *shown, *target])
    return markdown(rows)

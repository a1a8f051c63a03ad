"""The table of the shared memory that fully connected ranks hold."""

import json

from .cases import FOOTPRINT_SIZE, size_name
from .rounds import Samples
from .runners import Command, RunError, Ucr, output, started
from .tables import digits, markdown


def table(ucr: Ucr, counts: list[int], samples: Samples) -> str:
    """Runs once for each number of ranks, and tabulates. Failures are counted in `samples`."""
    rows = [["Ranks", "Each pair exchanges", "Host's growth", "Mapped"]]
    for ranks in counts:
        test: Command = ["shared_memory", "-n", ranks, "--sizes", FOOTPRINT_SIZE, "-c"]
        try:
            with started([ucr.program, *test, "--format", "json"]) as child:
                (result,) = json.loads(output(child))["results"]
        except RunError as error:
            samples.fail(f"shared_memory with {ranks} ranks", error)
            continue
        shown = (f"{digits(result[key])} MiB" for key in ("host_mib", "mapped_mib"))
        rows.append([str(ranks), size_name(FOOTPRINT_SIZE), *shown])
    return markdown(rows)

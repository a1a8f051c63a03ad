"""Measures ucr side by side with UCX, Open MPI, MPICH and the machine's limits.

Installs the peers and matplotlib under ${UCR_PEERS:-~/.cache/ucr}, builds, and runs everything in
short interleaved rounds, in a network namespace that has only lo. Needs micromamba, cc, iproute2,
user namespaces and two idle CPUs: the first two that it may use, so choose them with taskset.
UCR_* variables reach ucr-bench. Tables and plots also go to target/compare.

Without --table or --sweep it runs both. Ratios are ucr to the fastest peer that can run the same
way: of speed for rates and bandwidths, of time for the rest. Exits with 1 if a program failed; a
missed target is only reported.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from . import tables
from .cases import KIB, MIB, ROWS, SERIES, SWEEP_SIZES, size_name
from .rounds import measure
from .runners import Machine, Runner, all_runners
from .workspace import REPOSITORY, VENV, Workspace

RUNNERS = list(all_runners(Machine(Workspace(release=True), (0, 1))))
TABLE_ROUNDS, TABLE_SECONDS = 5, 0.08
SWEEP_ROUNDS, SWEEP_SECONDS = 3, 0.03
# Every test, place and mode once. Each start of a program that links UCX takes half a second.
SMOKE_ROWS = ["latency", "bw-1m-ucr", "containers-bw", "one-cpu", "tcp-latency", "allreduce-8"]
SMOKE_ROWS += ["put", "get", "am"]
SMOKE_SERIES = ["bw", "bw-touch"]


def size(text: str) -> int:
    found = re.fullmatch(r"(\d+)\s*([km]?)(?:i?b)?", text.strip().lower())
    value = int(found[1]) * {"": 1, "k": KIB, "m": MIB}[found[2]] if found else 0
    if not 0 < value <= SWEEP_SIZES[-1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1 to 64M")
    return value


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/compare",
        description=__doc__,
        epilog=f"rows: {' '.join(ROWS)}\nseries: {' '.join(SERIES)}\nrunners: {' '.join(RUNNERS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--table", nargs="*", metavar="ROW", help="the table of targets, or these rows of it")
    add("--sweep", nargs="*", metavar="SERIES", help="the sweep over sizes, or these series of it")
    add("--sizes", nargs="+", type=size, metavar="SIZE", help="of the sweep (1 to 64M, doubling)")
    add("--runners", nargs="+", choices=RUNNERS, default=RUNNERS, metavar="RUNNER")
    add("--rounds", type=int, help=f"(table {TABLE_ROUNDS}, sweep {SWEEP_ROUNDS})")
    add(
        "--seconds", type=float, help=f"for a figure (table {TABLE_SECONDS}, sweep {SWEEP_SECONDS})"
    )
    add("--docs", action="store_true", help="update docs/performance.md and the plots in docs/")
    add("--smoke", action="store_true", help="only prove that all runs, with a debug build of ucr")
    add("--prepared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    everything = options.table is None and options.sweep is None
    for name, known in (("table", ROWS), ("sweep", SERIES)):
        chosen = getattr(options, name)
        if unknown := set(chosen or []) - set(known):
            parser.error(f"--{name} takes {' '.join(known)}, not {' '.join(unknown)}")
        setattr(options, name, list(known) if everything or chosen == [] else chosen or [])
    if any(value is not None and not value > 0 for value in (options.rounds, options.seconds)):
        parser.error("--rounds and --seconds must be positive")
    if options.smoke:
        if options.docs:
            parser.error("the figures of --smoke mean nothing, so they do not go into --docs")
        options.rounds, options.seconds = 1, 0.002
        options.sizes = options.sizes or [8, 64 * KIB]
        if everything:
            options.table, options.sweep = SMOKE_ROWS, SMOKE_SERIES
    options.sizes = sorted(set(options.sizes or SWEEP_SIZES))
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("two CPUs are needed")
    return options


def main() -> int:
    options = parse()
    workspace = Workspace(release=not options.smoke)
    try:
        if options.prepared:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            return compare(options, workspace)
        workspace.prepare(build_ucr="ucr" in options.runners)
        # Every process in the pid namespace ends with the comparison, however that ends.
        unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
        again = [str(VENV / "bin/python"), str(REPOSITORY / "tools/compare"), "--prepared"]
        os.execvp(unshare[0], [*unshare, *again, *sys.argv[1:]])
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def compare(options: argparse.Namespace, workspace: Workspace) -> int:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    available = all_runners(Machine(workspace, (first, second)))
    runners = [runner for key, runner in available.items() if key in options.runners]
    directory = REPOSITORY / "docs" if options.docs else workspace.output
    page = directory / "performance.md"
    failures = 0
    if options.table:
        failures += run_table(options, runners, page)
    if options.sweep:
        failures += run_sweep(options, runners, page)
    print(f"compare: wrote {page}; {failures} runs failed", file=sys.stderr)
    return 1 if failures else 0


def run_table(options: argparse.Namespace, runners: list[Runner], page: Path) -> int:
    cases = {key: (ROWS[key].setup, ROWS[key].size) for key in options.table}
    rounds, seconds = options.rounds or TABLE_ROUNDS, options.seconds or TABLE_SECONDS
    samples = measure(cases.values(), runners, rounds, seconds)
    print(tables.detail(samples, cases, [runner.name for runner in runners]))
    publish(page, "table", tables.targets(samples, options.table))
    return samples.failures


def run_sweep(options: argparse.Namespace, runners: list[Runner], page: Path) -> int:
    from . import plots  # matplotlib exists only in the virtual environment

    series, sizes, names = options.sweep, options.sizes, [runner.name for runner in runners]
    work = [(SERIES[key], size) for key in series for size in sizes]
    rounds, seconds = options.rounds or SWEEP_ROUNDS, options.seconds or SWEEP_SECONDS
    samples = measure(work, runners, rounds, seconds)
    for key in series:
        cases = {f"{key} {size_name(size)}": (SERIES[key], size) for size in sizes}
        print(tables.detail(samples, cases, names))
    publish(page, "sweep", tables.sweep(samples, series, sizes))
    plots.draw(samples, series, sizes, names, page.parent)
    return samples.failures


def publish(page: Path, name: str, table: str) -> None:
    """Prints a table, and puts it between its two markers in the page, or else at the end."""
    print(table, flush=True)
    begin, end = f"<!-- compare {name} -->\n", f"<!-- end of compare {name} -->\n"
    before, _, rest = (page.read_text() if page.exists() else "").partition(begin)
    page.write_text(f"{before}{begin}{table}{end}{rest.partition(end)[2]}")

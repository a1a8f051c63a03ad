"""Measures ucr side by side with UCX, Open MPI, MPICH and the machine's limits.

Installs the peers and matplotlib under ${UCR_PEERS:-~/.cache/ucr}, builds, and runs everything in
short interleaved rounds, in a network namespace that has only lo. Needs micromamba, cc, iproute2,
user namespaces and two idle CPUs: the first two that it may use, so choose them with taskset.
UCR_* variables reach ucr-bench. Tables and plots also go to target/compare.

It runs the groups that are named, or else all: --table, --sweep, --drop-in, --collectives,
--crowd, --company, --quiet and --memory. In the first four, ratios are ucr to the fastest peer that
can run the same way: of speed for rates and bandwidths, of time for the rest. All other ratios are
of time. Exits with 1 if a program failed; being slower is only reported.

--collectives pins the ranks to the two CPUs in turn, and has an MPI give up a shared CPU while it
waits. A nonblocking collective is started and waited for at once. A bold ratio is above 1, and one
with ? lacks an MPI. Every library's own times go to target/compare/collectives.md.

--crowd does the same with many ranks, for joining, barrier, allreduce and alltoall, and also runs
ucr on tcp alone.

--drop-in runs one binary under ucr-run, on UCX, and on its MPI's own shared memory: the runners
ucr, ucx and own-sm. A run under ucr-run fails unless ucr's counters show that it carried the bytes.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import baseline, collectives, company, crowd, drop_in, footprint, quiet, tables
from .cases import (
    BASELINE_BOUND,
    COLLECTIVE_RANKS,
    COLLECTIVE_SIZES,
    COLLECTIVES,
    COMPANIES,
    CROWD_RANKS,
    DROP_IN_ROWS,
    FOOTPRINT_RANKS,
    KIB,
    MIB,
    QUIET_LANES,
    ROWS,
    SERIES,
    SWEEP_SIZES,
    Case,
    size_name,
)
from .placement import observe
from .rounds import Bench, Results, Samples
from .runners import BASELINE, UCR, Machine, Runner, Ucr, all_runners
from .workspace import REPOSITORY, VENV, Workspace, resolve_commit

RUNNERS = list(
    dict.fromkeys([*all_runners(Machine(Workspace(release=True), (0, 1))), *drop_in.NAMES])
)
TABLE_ROUNDS, TABLE_SECONDS = 5, 0.08
SWEEP_ROUNDS, SWEEP_SECONDS = 3, 0.03
DROP_IN_ROUNDS, DROP_IN_SECONDS = 5, 0.06
COLLECTIVE_ROUNDS, COLLECTIVE_SECONDS = 5, 0.03
CROWD_ROUNDS, CROWD_SECONDS = 5, 0.1
COMPANY_ROUNDS, COMPANY_SECONDS = 15, 0.04
QUIET_ROUNDS, QUIET_SAMPLES = 5, 500
# What each group's option may name.
GROUPS: dict[str, list[str]] = {
    "table": list(ROWS),
    "sweep": list(SERIES),
    "drop-in": list(DROP_IN_ROWS),
    "collectives": list(COLLECTIVES),
    "company": list(COMPANIES),
    "quiet": list(QUIET_LANES),
}
# Every test, place and mode once. Each start of a program that links UCX takes half a second.
SMOKE_ROWS = ["latency", "bw-1m-ucr", "containers-bw", "one-cpu", "tcp-latency", "put"]
SMOKE_ROWS += ["get", "am"]
SMOKE_SERIES = ["bw", "bw-touch"]
SMOKE_DROP_IN = ["ompi-latency", "ompi-containers", "mpich-rate", "tag_bw"]
SMOKE_RANKS, SMOKE_SAMPLES = 4, 4
# The fewest that share a CPU.
SMOKE_COLLECTIVE_RANKS = 3
MOST_COLLECTIVE_RANKS = 16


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
        epilog="\n".join(
            f"--{name}: {' '.join(known)}"
            for name, known in (GROUPS | {"runners": RUNNERS}).items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--table", nargs="*", metavar="ROW", help="the table for two processes, or these rows of it"
    )
    add("--sweep", nargs="*", metavar="SERIES", help="the sweep over sizes, or these series of it")
    add(
        "--drop-in",
        dest="drop-in",
        nargs="*",
        metavar="ROW",
        help="unmodified MPI programs and ucx_perftest on ucr, or these rows",
    )
    add(
        "--collectives",
        nargs="*",
        type=str.lower,
        metavar="TEST",
        help="every collective against the MPIs, or these",
    )
    add("--ranks", nargs="+", type=int, metavar="N", help="of the collectives (2 and 8)")
    add(
        "--crowd",
        nargs="*",
        type=int,
        metavar="RANKS",
        help="many ranks on two CPUs (16, 64 and 128)",
    )
    add("--company", nargs="*", metavar="COMPANY", help="small messages in each or these companies")
    add("--quiet", nargs="*", metavar="LANE", help="a quiet peer's message to a busy worker")
    add(
        "--memory",
        nargs="*",
        type=int,
        metavar="RANKS",
        help=f"the shared memory of fully connected ranks ({FOOTPRINT_RANKS})",
    )
    add("--baseline", metavar="COMMIT", help="also run the table and the sweep with its ucr-bench")
    add(
        "--sizes",
        nargs="+",
        type=size,
        metavar="SIZE",
        help="of the sweep (1 to 64M, doubling) and the collectives (8, 64k and 1M)",
    )
    add("--runners", nargs="+", choices=RUNNERS, default=RUNNERS, metavar="RUNNER")
    add(
        "--rounds",
        type=int,
        help=f"(table {TABLE_ROUNDS}, sweep {SWEEP_ROUNDS}, drop-in {DROP_IN_ROUNDS}, "
        f"collectives {COLLECTIVE_ROUNDS}, crowd {CROWD_ROUNDS}, "
        f"company {COMPANY_ROUNDS}, quiet {QUIET_ROUNDS})",
    )
    add(
        "--seconds",
        type=float,
        help=f"for a figure (table {TABLE_SECONDS}, sweep {SWEEP_SECONDS}, "
        f"drop-in {DROP_IN_SECONDS}, collectives {COLLECTIVE_SECONDS}, crowd {CROWD_SECONDS}, "
        f"company {COMPANY_SECONDS})",
    )
    add(
        "--settle",
        type=float,
        default=0,
        metavar="SECONDS",
        help="for each group, on more rounds: until each placement has had --rounds, or until a "
        "ratio against a baseline or in company is clear of its bound",
    )
    add("--docs", action="store_true", help="update docs/performance.md and the plots in docs/")
    add("--smoke", action="store_true", help="only prove that all runs, with a debug build of ucr")
    add("--prepared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    everything = all(getattr(options, name) is None for name in [*GROUPS, "memory", "crowd"])
    for name, known in GROUPS.items():
        chosen = getattr(options, name)
        if unknown := set(chosen or []) - set(known):
            parser.error(f"--{name} takes {' '.join(known)}, not {' '.join(unknown)}")
        chosen = list(known) if everything or chosen == [] else chosen or []
        setattr(options, name.replace("-", "_"), chosen)
    if everything or options.memory == []:
        options.memory = [SMOKE_RANKS if options.smoke else FOOTPRINT_RANKS]
    if everything or options.crowd == []:
        options.crowd = [SMOKE_RANKS] if options.smoke else CROWD_RANKS
    if any(ranks < 2 for ranks in (options.memory or []) + (options.crowd or [])):
        parser.error("--memory and --crowd need at least 2 ranks")
    if "ucr" not in options.runners:
        if (
            options.baseline
            or not everything
            and (options.company or options.quiet or options.memory or options.crowd)
        ):
            parser.error("--baseline, --crowd, --company, --quiet and --memory need the runner ucr")
        options.company = options.quiet = options.memory = options.crowd = []
    if not set(options.runners) & set(drop_in.NAMES):
        if options.drop_in and not everything:
            parser.error(f"--drop-in needs one of the runners {' '.join(drop_in.NAMES)}")
        options.drop_in = []
    check_collectives(parser, options, everything)
    if options.runners == ["own-sm"] and (options.table or options.sweep):
        parser.error("the runner own-sm applies only to --drop-in")
    if options.baseline is not None:
        if not (options.table or options.sweep):
            parser.error("--baseline applies to --table and --sweep")
        revision, options.baseline = options.baseline, resolve_commit(options.baseline)
        if options.baseline is None:
            parser.error(f"--baseline takes a commit of this repository, not {revision!r}")
    if any(value is not None and not value > 0 for value in (options.rounds, options.seconds)):
        parser.error("--rounds and --seconds must be positive")
    if not options.settle >= 0:
        parser.error("--settle must not be negative")
    if options.smoke:
        if options.docs:
            parser.error("the figures of --smoke mean nothing, so they do not go into --docs")
        options.rounds, options.seconds = 1, 0.002
        options.sizes = options.sizes or [8, 64 * KIB]
        options.ranks = options.ranks or [SMOKE_COLLECTIVE_RANKS]
        if everything:
            options.table, options.sweep = SMOKE_ROWS, SMOKE_SERIES
            options.drop_in = options.drop_in and SMOKE_DROP_IN
            options.company = options.company and ["all"]
    options.ranks = sorted(set(options.ranks or COLLECTIVE_RANKS))
    options.collective_sizes = sorted(set(options.sizes or COLLECTIVE_SIZES))
    options.sizes = sorted(set(options.sizes or SWEEP_SIZES))
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("two CPUs are needed")
    return options


def check_collectives(
    parser: argparse.ArgumentParser, options: argparse.Namespace, everything: bool
) -> None:
    """Refuses what --collectives cannot run, or leaves the group out if nobody named it."""
    if options.ranks and not options.collectives:
        parser.error("--ranks applies to --collectives")
    if not all(2 <= ranks <= MOST_COLLECTIVE_RANKS for ranks in options.ranks or []):
        parser.error(f"--ranks takes numbers from 2 to {MOST_COLLECTIVE_RANKS}")
    refusal = None
    if not set(options.runners) & set(collectives.NAMES):
        refusal = f"--collectives needs one of the runners {' '.join(collectives.NAMES)}"
    elif any(size % 4 for size in options.sizes or []):
        refusal = "--collectives needs sizes that are multiples of 4, since it sums floats"
    if refusal and options.collectives and not everything:
        parser.error(refusal)
    options.collectives = [] if refusal else list(dict.fromkeys(options.collectives))


def main() -> int:
    options = parse()
    workspace = Workspace(release=not options.smoke)
    try:
        if options.prepared:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            return compare(options, workspace)
        workspace.prepare()
        benches = options.table, options.sweep, options.company, options.quiet, options.memory
        if "ucr" in options.runners and (any(benches) or options.collectives or options.crowd):
            workspace.build_ucr_bench()
        if "ucr" in options.runners and options.drop_in:
            workspace.build_drop_in()
        if options.baseline:
            workspace.prepare_baseline(options.baseline)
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
    # Many ranks, and many workers in one process, need more descriptors than the usual soft limit.
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    first, second, *_ = sorted(os.sched_getaffinity(0))
    machine = Machine(workspace, (first, second))
    runners = [runner for key, runner in all_runners(machine).items() if key in options.runners]
    if options.baseline:
        # Next to ucr, which is first, so that the two run moments apart.
        runners.insert(1, Ucr(machine, BASELINE, options.baseline))
    directory = REPOSITORY / "docs" if options.docs else workspace.output
    page = directory / "performance.md"
    failures = 0
    if options.table:
        failures += run_table(options, machine, runners, page)
    if options.sweep:
        failures += run_sweep(options, machine, runners, page)
    if options.drop_in:
        failures += run_drop_in(options, machine, page)
    if options.collectives:
        failures += run_collectives(options, machine, page)
    if options.crowd:
        failures += run_crowd(options, machine, page)
    if options.company:
        failures += run_company(options, machine, page)
    if options.quiet:
        failures += run_quiet(options, machine, page)
    if options.memory:
        failures += run_memory(options, machine, page)
    print(f"compare: wrote {page}; {failures} runs failed", file=sys.stderr)
    return 1 if failures else 0


def measure(
    options: argparse.Namespace,
    machine: Machine,
    runners: list[Runner],
    cases: list[Case],
    effort: tuple[int, float],
) -> Samples:
    rounds, seconds = effort
    bench = Bench(runners, seconds, lambda: observe(machine))
    bench.measure(cases, rounds)
    if any(setup.company for setup, _ in cases):
        wanting = partial(bench.in_doubt, company.BOUNDS, cases)
    elif options.baseline:
        wanting = partial(bench.in_doubt, {BASELINE: BASELINE_BOUND}, cases)
    else:
        wanting = partial(bench.short_of, rounds, cases)
    bench.settle(wanting, options.settle)
    return bench.samples


def only_baseline(runners: list[Runner]) -> bool:
    """Whether no peer runs, so that the page must keep the tables and plots that show the peers."""
    return [runner.name for runner in runners] == [UCR, BASELINE]


def run_table(
    options: argparse.Namespace, machine: Machine, runners: list[Runner], page: Path
) -> int:
    cases = {key: (ROWS[key].setup, ROWS[key].size) for key in options.table}
    rounds, seconds = options.rounds or TABLE_ROUNDS, options.seconds or TABLE_SECONDS
    samples = measure(options, machine, runners, list(cases.values()), (rounds, seconds))
    if not only_baseline(runners):
        names = [runner.name for runner in runners]
        print(by_placement(samples, lambda it: tables.detail(it, cases, names)))
        publish(page, "table", by_placement(samples, lambda it: tables.overview(it, options.table)))
    if options.baseline:
        text = by_placement(samples, lambda it: baseline.table(it, options.table, options.baseline))
        publish(page, "baseline table", text)
    return samples.failures


def run_sweep(
    options: argparse.Namespace, machine: Machine, runners: list[Runner], page: Path
) -> int:
    from . import plots  # matplotlib exists only in the virtual environment

    series, sizes = options.sweep, options.sizes
    work = [(SERIES[key], size) for key in series for size in sizes]
    rounds, seconds = options.rounds or SWEEP_ROUNDS, options.seconds or SWEEP_SECONDS
    samples = measure(options, machine, runners, work, (rounds, seconds))
    if not only_baseline(runners):
        names = [runner.name for runner in runners if runner.name != BASELINE]
        cases = {f"{key} {size_name(it)}": (SERIES[key], it) for key in series for it in sizes}
        print(by_placement(samples, lambda it: tables.detail(it, cases, names)))
        publish(page, "sweep", by_placement(samples, lambda it: tables.sweep(it, series, sizes)))
        for placement in samples.placements()[:1]:
            plots.draw(samples.results[placement], placement, (series, sizes), names, page.parent)
    if options.baseline:
        text = by_placement(samples, lambda it: baseline.sweep(it, series, sizes, options.baseline))
        publish(page, "baseline sweep", text)
    return samples.failures


def run_drop_in(options: argparse.Namespace, machine: Machine, page: Path) -> int:
    libraries = [library for library in drop_in.NAMES if library in options.runners]
    runners: list[Runner] = [drop_in.Clients(machine, library) for library in libraries]
    cases = {key: (DROP_IN_ROWS[key].setup, DROP_IN_ROWS[key].size) for key in options.drop_in}
    rounds, seconds = options.rounds or DROP_IN_ROUNDS, options.seconds or DROP_IN_SECONDS
    samples = measure(options, machine, runners, list(cases.values()), (rounds, seconds))
    names = [runner.name for runner in runners]
    print(by_placement(samples, lambda it: tables.detail(it, cases, names)))
    publish(page, "drop-in", by_placement(samples, lambda it: drop_in.table(it, options.drop_in)))
    return samples.failures


def run_collectives(options: argparse.Namespace, machine: Machine, page: Path) -> int:
    libraries = [it for key, it in collectives.libraries(machine).items() if key in options.runners]
    rounds, seconds = options.rounds or COLLECTIVE_ROUNDS, options.seconds or COLLECTIVE_SECONDS
    plan = collectives.Plan(options.collectives, options.collective_sizes, options.ranks, seconds)
    samples = collectives.measure(libraries, plan, rounds, lambda: observe(machine))
    names = [library.name for library in libraries]
    peers = [name for name in names if name != UCR]
    detail = by_placement(samples, lambda it: tables.detail(it, plan.cases(), names))
    (machine.workspace.output / "collectives.md").write_text(detail)
    if UCR in names and peers:
        table = by_placement(samples, lambda it: collectives.table(it, plan, peers))
        publish(page, "collectives", table)
    else:
        print(detail)
    return samples.failures


def run_crowd(options: argparse.Namespace, machine: Machine, page: Path) -> int:
    rounds, seconds = options.rounds or CROWD_ROUNDS, options.seconds or CROWD_SECONDS
    libraries = [it for key, it in collectives.libraries(machine).items() if key in options.runners]
    libraries.append(collectives.UcrCollectives(machine, crowd.ON_TCP, "tcp"))
    samples = Samples()
    publish(page, "crowd", crowd.table(libraries, options.crowd, (rounds, seconds), samples))
    return samples.failures


def run_company(options: argparse.Namespace, machine: Machine, page: Path) -> int:
    runners: list[Runner] = [company.Alone(Ucr(machine)), Ucr(machine)]
    if "ucx" in options.runners:
        runners.append(company.UcxInCompany(machine))
    work = [case for key in options.company for case in company.cases(key)]
    rounds, seconds = options.rounds or COMPANY_ROUNDS, options.seconds or COMPANY_SECONDS
    samples = measure(options, machine, runners, work, (rounds, seconds))
    publish(page, "company", by_placement(samples, lambda it: company.table(it, options.company)))
    return samples.failures


def run_quiet(options: argparse.Namespace, machine: Machine, page: Path) -> int:
    rounds, count = (
        options.rounds or QUIET_ROUNDS,
        SMOKE_SAMPLES if options.smoke else QUIET_SAMPLES,
    )
    samples = Samples()
    publish(page, "quiet", quiet.table(Ucr(machine), options.quiet, rounds, count, samples))
    return samples.failures


def run_memory(options: argparse.Namespace, machine: Machine, page: Path) -> int:
    samples = Samples()
    publish(page, "memory", footprint.table(Ucr(machine), options.memory, samples))
    return samples.failures


def by_placement(samples: Samples, table: Callable[[Results], str]) -> str:
    return "\n".join(
        f"**{placement.title()}**, {samples.runs[placement]} of {samples.runs.total()} runs:\n\n"
        + table(samples.results[placement])
        for placement in samples.placements()
    )


def publish(page: Path, name: str, table: str) -> None:
    """Prints a table, and puts it between its two markers in the page, or else at the end."""
    print(table, flush=True)
    begin, end = f"<!-- compare {name} -->\n", f"<!-- end of compare {name} -->\n"
    before, _, rest = (page.read_text() if page.exists() else "").partition(begin)
    page.write_text(f"{before}{begin}{table}{end}{rest.partition(end)[2]}")

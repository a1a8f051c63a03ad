"""One runner for each contender. All give seconds per message, whatever their program prints."""

import contextlib
import itertools
import json
import math
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from .cases import KIB, STRETCHES, Place, Setup, window
from .workspace import PEERS, Workspace

UCR, BASELINE, LIMITS = "ucr", "Baseline", "No library"
TIMEOUT_SECONDS = 120

# The comparison has a network namespace to itself, so every port is free.
PORTS = itertools.cycle(range(10000, 30000))

Command = Sequence[str | int | float | Path]
Child = subprocess.Popen[str]


class RunError(Exception):
    """A program failed, hung or printed no figure."""


class Runner(Protocol):
    @property
    def name(self) -> str: ...

    def supports(self, setup: Setup, size: int) -> bool:
        """Whether the program can run in just this way."""

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        """Spends about `seconds` on each size. The sizes have the same window."""


class Wrapper(Protocol):
    """A command that runs a peer's program on another library."""

    @property
    def command(self) -> Command: ...

    def verify(self, errors: str, least_bytes: int) -> None:
        """Raises `RunError` unless the standard error shows that library carrying the bytes."""


@dataclass(frozen=True)
class Machine:
    workspace: Workspace
    cpus: tuple[int, int]

    def rank(self, place: Place, rank: int) -> Command:
        """What goes before a rank's command to put it in its place."""
        pinned: Command = ["taskset", "-c", self.cpus[0 if place == "one-cpu" else rank]]
        return [*pinned, *self.container(place)]

    def container(self, place: Place, scenario: str = "container") -> Command:
        return [self.workspace.confine, scenario, "--"] if place == "containers" else []


@contextlib.contextmanager
def started(command: Command, **variables: str) -> Iterator[Child]:
    """Runs a command in its own process group, which is killed if it outlasts the block."""
    child = subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | {"UCX_NET_DEVICES": "lo", "UCR_NET_DEVICES": "lo"} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with child:
        try:
            yield child
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


def output(child: Child) -> str:
    return outputs(child)[0]


def await_output(child: Child) -> None:
    """Returns when the child has printed something or ended, and leaves that unread."""
    if child.stdout and not select.select([child.stdout], [], [], TIMEOUT_SECONDS)[0]:
        raise RunError(f"{child.args!r} has printed nothing")


def outputs(child: Child) -> tuple[str, str]:
    """The standard output and error of a child that succeeds."""
    try:
        printed, errors = child.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise RunError(str(error)) from error
    if child.returncode != 0:
        raise RunError(f"{child.args!r} ended with {child.returncode}:\n{printed}{errors}")
    return printed, errors


def best_times(command: Command) -> dict[int, float]:
    """Runs one of the C programs, and takes its fastest line for each size."""
    with started(command) as child:
        return fastest_lines(output(child))


def fastest_lines(printed: str) -> dict[int, float]:
    times: dict[int, float] = {}
    for line in printed.splitlines():
        match line.split():
            case [_, size, seconds] if size.isdecimal():
                times[int(size)] = min(float(seconds), times.get(int(size), math.inf))
    return times


@dataclass(frozen=True)
class Ucr:
    machine: Machine
    name: str = UCR
    commit: str | None = None
    """Of an earlier ucr-bench to run in place of this checkout's."""

    @property
    def program(self) -> Path:
        workspace = self.machine.workspace
        return workspace.ucr_bench_of(self.commit) if self.commit else workspace.ucr_bench

    def supports(self, setup: Setup, size: int) -> bool:
        return True

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        company = setup.company
        arguments: Command = [
            *(setup.test, "-t", seconds),
            *("--sizes", ",".join(map(str, sizes)), "-W", window(sizes[0])),
            *("-b", "single" if setup.mode == "single" else "multiple"),
            *("--memory", "ucr" if setup.ucr_memory else "heap"),
            *(["--touch"] if setup.mode == "touch" else []),
            *([*company.options(), f"--stretch={STRETCHES[setup.test]}"] if company else []),
        ]
        results = self.results(arguments, setup.place)
        if setup.test == "bw":
            return {int(row["size"]): 1 / row["messages_per_s"] for row in results}
        return {int(row["size"]): row["latency_us"] / 1e6 for row in results}

    def results(self, arguments: Command, place: Place = "host") -> list[dict[str, float]]:
        """Runs two ranks, and returns the rows that they report."""
        command: Command = [self.program, *arguments, "--format", "json"]
        job = {"UCR_SIZE": "2", "UCR_ROOT": f"127.0.0.1:{next(PORTS)}", "UCR_TOKEN": "compare"}
        if place == "tcp":
            job["UCR_TLS"] = "tcp"
        with (
            started([*self.machine.rank(place, 0), *command], UCR_RANK="0", **job) as first,
            started([*self.machine.rank(place, 1), *command], UCR_RANK="1", **job) as second,
        ):
            rows: list[dict[str, float]] = json.loads(output(first))["results"]
            output(second)
        return rows


# A container that keeps /tmp, since the launcher's files are there, and perhaps this checkout.
MPI_CONTAINER = "userns,pidns,ipcns,private-shm"


@dataclass(frozen=True)
class Mpi:
    machine: Machine
    name: str
    prefix: str
    launch: Command
    wrapper: Wrapper | None = None

    def supports(self, setup: Setup, size: int) -> bool:
        return setup.place == "host" and setup.test != "am_latency"

    def launcher(self, ranks: int) -> Command:
        return [PEERS / self.prefix / "bin/mpiexec", "-n", ranks, *self.launch]

    def program(self, name: str) -> Path:
        return self.machine.workspace.output / f"{name}-{self.prefix}"

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        launcher, program = self.launcher(2), self.program("mpi_pt2pt")
        arguments: Command = [setup.test, seconds, *self.machine.cpus, window(sizes[0]), setup.mode]
        container = self.machine.container(setup.place, MPI_CONTAINER)
        wrapper = self.wrapper.command if self.wrapper else []
        with started([*launcher, *container, *wrapper, program, *arguments, *sizes]) as child:
            printed, errors = outputs(child)
        if self.wrapper:
            self.wrapper.verify(errors, sum(sizes) * window(sizes[0]))
        return fastest_lines(printed)


@dataclass(frozen=True)
class Limits:
    machine: Machine
    name: str = LIMITS

    def supports(self, setup: Setup, size: int) -> bool:
        if setup.place != "host" or setup.mode == "touch":
            return False
        if size <= 8:
            return setup.test in ("latency", "bw")
        return setup.test == "bw" and setup.mode == "single" and size >= 4 * KIB

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        test = "memcpy" if setup.ucr_memory else setup.test
        program = self.machine.workspace.output / "limits"
        return best_times([program, test, seconds / 2, *self.machine.cpus, *sizes])


# ucp_put_lat is left out: it is a ping-pong of puts, not a put and its flush.
UCX_TESTS = {
    "latency": "tag_lat",
    "bw": "tag_bw -O {window}",
    "get_latency": "ucp_get -O 1",
    "am_latency": "ucp_am_lat -y",
}


@dataclass(frozen=True)
class UcxPerftest:
    """It has one buffer, never touches it, and takes iterations instead of a time."""

    machine: Machine
    name: str = "UCX"
    last_times: dict[tuple[Setup, int], float] = field(default_factory=dict)
    wrapper: Wrapper | None = None

    def supports(self, setup: Setup, size: int) -> bool:
        return setup.mode == "single" and setup.test in UCX_TESTS

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        if any((setup, size) not in self.last_times for size in sizes):
            guess = 4e-3 if setup.place == "one-cpu" else 1e-6
            self.last_times.update({(setup, size): guess + size / 2e9 for size in sizes})
            self.run_once(setup, sizes, seconds)
        return self.run_once(setup, sizes, seconds)

    def run_once(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        legs = 2 if setup.test in ("latency", "am_latency") else 1
        # Beside the program, since a container hides a checkout in /tmp.
        batch = PEERS / "ucx_perftest.batch"
        least_bytes = 0
        with batch.open("w") as file:
            for size in sizes:
                count = max(4, math.ceil(seconds / legs / self.last_times[setup, size]))
                test = setup.perftest or UCX_TESTS[setup.test].format(window=window(size))
                least_bytes += count * size
                print(f"{size} -t {test} -s {size} -n {count} -w {max(2, count // 3)}", file=file)
        port = next(PORTS)
        wrapper = self.wrapper.command if self.wrapper else []
        program: Command = [*wrapper, PEERS / "ompi/bin/ucx_perftest", "-p", port, "-b", batch]
        variables = {"UCX_TLS": "tcp"} if setup.place == "tcp" else {}
        asking = [*self.machine.rank(setup.place, 0), *program, "-f", "-v", "127.0.0.1"]
        with started([*self.machine.rank(setup.place, 1), *program], **variables) as server:
            await_listener(server, port)
            with started(asking, **variables) as client:
                printed, errors = outputs(client)
            errors += outputs(server)[1]
        if self.wrapper:
            self.wrapper.verify(errors, least_bytes)
        times = ucx_times(printed)
        self.last_times.update({(setup, size): time for size, time in times.items()})
        return times


def await_listener(server: Child, port: int) -> None:
    listening, deadline = f":{port:04X} 00000000:0000 0A", time.monotonic() + TIMEOUT_SECONDS
    while listening not in Path("/proc/net/tcp").read_text():
        if server.poll() is not None or time.monotonic() > deadline:
            raise RunError(f"ucx_perftest did not listen: {output(server)}")
        time.sleep(0.002)


def ucx_times(printed: str) -> dict[int, float]:
    """Reads the overall latency or rate, whichever has more digits, so its MB of 2^20 is unused."""
    times = {}
    for line in printed.splitlines():
        match line.split(","):
            case [size, _, _, _, latency, _, _, _, rate] if size.isdecimal():
                slow = float(latency) * 1000 > float(rate)
                times[int(size)] = float(latency) / 1e6 if slow else 1 / float(rate)
    return times


OPEN_MPI_OVER_UCX = {
    "pml": "ucx",
    "osc": "ucx",
    "btl": "self",
    "pml_ucx_tls": "any",
    "pml_ucx_devices": "any",
}
OPEN_MPI_SM = {"pml": "ob1", "btl": "self,sm", "osc": "^ucx"}
MPICH_OVER_UCX = {"MPIR_CVAR_CH4_NETMOD": "ucx", "MPIR_CVAR_NOLOCAL": "1"}


def open_mpi(
    machine: Machine,
    parameters: dict[str, str],
    name: str = "Open MPI",
    wrapper: Wrapper | None = None,
) -> Mpi:
    launch = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    # Open MPI yields when it believes that ranks share a core, as with two hardware threads.
    for parameter in ({"mpi_yield_when_idle": "0"} | parameters).items():
        launch += ["--mca", *parameter]
    return Mpi(machine, name, "ompi", launch, wrapper)


def mpich(machine: Machine, variables: dict[str, str], wrapper: Wrapper | None = None) -> Mpi:
    launch = ["-launcher", "fork", "-hosts", "127.0.0.1"]
    for variable in variables.items():
        launch += ["-genv", *variable]
    return Mpi(machine, "MPICH", "mpich", launch, wrapper)


def all_runners(machine: Machine) -> dict[str, Runner]:
    return {
        "ucr": Ucr(machine),
        "ucx": UcxPerftest(machine),
        "ompi-ucx": open_mpi(machine, OPEN_MPI_OVER_UCX, "Open MPI over UCX"),
        "ompi-sm": open_mpi(machine, OPEN_MPI_SM, "Open MPI sm"),
        "mpich": mpich(machine, {}),
        "limits": Limits(machine),
    }

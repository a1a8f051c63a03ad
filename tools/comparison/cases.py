"""What is measured: the rows of the tables, and the series of the sweep."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, get_args

KIB = 1 << 10
MIB = 1 << 20

Collective = Literal[
    "barrier", "bcast", "reduce", "allreduce", "gather", "gatherv", "scatter", "scatterv",
    "allgather", "allgatherv", "alltoall", "alltoallv", "reduce_scatter", "scan",
    "ibarrier", "ibcast", "iallreduce", "ialltoall",
]  # fmt: skip
Test = Literal["latency", "bw", "put_latency", "get_latency", "am_latency"] | Collective
Mode = Literal["single", "multiple", "touch"]
Place = Literal["host", "containers", "one-cpu", "tcp"]
Client = Literal["ompi", "mpich", "ucx_perftest"]


@dataclass(frozen=True)
class Company:
    """What each rank's worker has besides its partner, while it receives from any peer."""

    title: str
    local_peers: int = 0
    tcp_peers: int = 0
    posted: int = 0
    held: int = 0
    handlers: int = 0

    def counts(self) -> dict[str, int]:
        """By ucr-bench's option, in the order of ucx_company's arguments."""
        return {
            "--local-peers": self.local_peers,
            "--tcp-peers": self.tcp_peers,
            "--posted": self.posted,
            "--held": self.held,
            "--handlers": self.handlers,
        }

    def options(self) -> list[str]:
        return ["--any-source", *(f"{name}={count}" for name, count in self.counts().items())]


@dataclass(frozen=True)
class Setup:
    """Everything about a measurement but its size."""

    test: Test
    mode: Mode = "single"
    place: Place = "host"
    ucr_memory: bool = False
    """ucr sends from its shared heap. The peers use ordinary memory all the same."""
    company: Company | None = None
    client: Client | None = None
    """The program that runs unmodified, in the rows of the drop-in."""
    perftest: str | None = None
    """The test of `ucx_perftest`, if that is the client."""
    ranks: int = 2


Case = tuple[Setup, int]
"""A setup and a size in bytes."""


@dataclass(frozen=True)
class Row:
    title: str
    setup: Setup
    size: int


LATENCY, BANDWIDTH, RATE = Setup("latency"), Setup("bw"), Setup("bw", "multiple")

ROWS = {
    "latency": Row("8 B latency", LATENCY, 8),
    "rate-8": Row("8 B message rate, `-b multiple`", RATE, 8),
    "rate-256": Row("256 B message rate, `-b multiple`", RATE, 256),
    "rate-8-single": Row("8 B message rate, `-b single`", BANDWIDTH, 8),
    "bw-4k": Row("4 KiB bandwidth", BANDWIDTH, 4 * KIB),
    "bw-64k": Row("64 KiB bandwidth", BANDWIDTH, 64 * KIB),
    "bw-1m": Row("1 MiB bandwidth", BANDWIDTH, MIB),
    "bw-1m-ucr": Row("1 MiB bandwidth from a `Buf`", Setup("bw", ucr_memory=True), MIB),
    "bw-1m-touch": Row("1 MiB bandwidth, touched", Setup("bw", "touch"), MIB),
    "containers-latency": Row(
        "Two containers, 8 B latency", Setup("latency", place="containers"), 8
    ),
    "containers-bw": Row("Two containers, 1 MiB bandwidth", Setup("bw", place="containers"), MIB),
    "one-cpu": Row("One CPU, 8 B latency", Setup("latency", place="one-cpu"), 8),
    "tcp-latency": Row("TCP on loopback, 8 B latency", Setup("latency", place="tcp"), 8),
    "tcp-bw": Row("TCP on loopback, 1 MiB bandwidth", Setup("bw", place="tcp"), MIB),
    "put": Row("8 B put and flush", Setup("put_latency"), 8),
    "get": Row("8 B get", Setup("get_latency"), 8),
    "am": Row("8 B active-message latency", Setup("am_latency"), 8),
}

MPI_ROWS = {
    "latency": Row("8 B latency", LATENCY, 8),
    "rate": Row("8 B message rate", RATE, 8),
    "bw-64k": Row("64 KiB bandwidth", BANDWIDTH, 64 * KIB),
    "bw-1m": Row("1 MiB bandwidth", BANDWIDTH, MIB),
    "containers": Row("two containers, 1 MiB", Setup("bw", place="containers"), MIB),
}
MPI_NAMES: dict[Client, str] = {"ompi": "Open MPI", "mpich": "MPICH"}

# Every UCP test of ucx_perftest on host memory, by what it measures and at which sizes.
PERFTESTS: list[tuple[Test, list[int], list[str]]] = [
    ("latency", [8], ["tag_lat", "tag_sync_lat", "stream_lat", "ucp_am_lat", "ucp_put_lat"]),
    ("bw", [8, MIB], ["tag_bw", "tag_sync_bw", "stream_bw", "ucp_am_bw", "ucp_put_bw", "ucp_get"]),
    ("bw", [8], ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"]),
]

# A round trip has one message in flight, so latency has no series with multiple buffers.
SERIES = {
    "latency": LATENCY,
    "latency-touch": Setup("latency", "touch"),
    "bw": BANDWIDTH,
    "bw-multiple": RATE,
    "bw-touch": Setup("bw", "touch"),
}
SWEEP_SIZES = [1 << power for power in range(27)]
# A ratio against a peer is shown in bold if ucr is behind by more than this.
TOLERANCE = 0.05

COMPANIES = {
    "none": Company("None"),
    "local-26": Company("26 active local peers", local_peers=26),
    "local-64": Company("64 active local peers", local_peers=64),
    "tcp": Company("An idle TCP peer", tcp_peers=1),
    "posted": Company("1,000 other receives", posted=1000),
    "held": Company("1,000 other messages", held=1000),
    "handlers": Company("16 handlers", handlers=16),
    "all": Company("All at once", local_peers=64, tcp_peers=1, posted=1000, held=1000, handlers=16),
}
# Iterations between two exchanges with the local peers. The pair alone pauses just as often.
STRETCHES = {"latency": 1000, "bw": 100}
# A ratio of time to each reference is shown in bold above these.
ALONE_BOUND, UCX_BOUND, BASELINE_BOUND = 1.2, 0.8, 1.05

COLLECTIVES: list[Collective] = list(get_args(Collective))
COLLECTIVE_SIZES, COLLECTIVE_RANKS = [8, 64 * KIB, MIB], [2, 8]

CROWD_TESTS: list[Collective] = ["barrier", "allreduce", "alltoall"]
CROWD_SIZES, CROWD_RANKS = [8, KIB], [16, 64, 128]

QUIET_LANES = {"mm": "Shared memory", "tcp": "TCP"}

FOOTPRINT_RANKS, FOOTPRINT_SIZE = 128, KIB


def window(size: int) -> int:
    """OSU's window up to OSU's largest size; beyond, one whose buffers fit in memory."""
    return 64 if size <= 4 * MIB else 4


def size_name(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def drop_in_rows() -> dict[str, Row]:
    rows = {}
    for client, name in MPI_NAMES.items():
        for key, row in MPI_ROWS.items():
            setup = replace(row.setup, client=client)
            rows[f"{client}-{key}"] = replace(row, title=f"{name}, {row.title}", setup=setup)
    for test, sizes, names in PERFTESTS:
        for name, size in itertools.product(names, sizes):
            setup = Setup(test, client="ucx_perftest", perftest=name)
            title = f"`ucx_perftest -t {name}`, {size_name(size)}"
            rows[f"{name}-1m" if size == MIB else name] = Row(title, setup, size)
    return rows


DROP_IN_ROWS = drop_in_rows()

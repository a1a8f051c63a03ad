"""Installs and builds everything that a comparison runs."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
REPOSITORY = SOURCES.parent.parent
PEERS = Path(os.environ.get("UCR_PEERS") or "~/.cache/ucr").expanduser().resolve()
VENV = PEERS / "venv"


@cache
def target_directory() -> Path:
    command = ["cargo", "metadata", "--no-deps", "--offline", "--format-version", "1"]
    return Path(json.loads(subprocess.check_output(command, cwd=REPOSITORY))["target_directory"])


@dataclass(frozen=True)
class Workspace:
    """Where the programs are once `prepare` has run."""

    release: bool

    @property
    def output(self) -> Path:
        return target_directory() / "compare"

    @property
    def ucr_bench(self) -> Path:
        return target_directory() / ("release" if self.release else "debug") / "ucr-bench"

    @property
    def confine(self) -> Path:
        return target_directory() / "debug" / "confine"

    def prepare(self, build_ucr: bool) -> None:
        run(REPOSITORY / "tools/install-peers", "ompi", "mpich")
        if not (VENV / "bin/pip").exists():
            run(sys.executable, "-m", "venv", VENV)
        pip = (VENV / "bin/pip", "--quiet", "--disable-pip-version-check")
        run(*pip, "install", "--requirement", SOURCES / "requirements.txt")
        if build_ucr:
            run("cargo", "build", "--bin", "ucr-bench", *(["--release"] if self.release else []))
        run("cargo", "build", "--quiet", "--package", "ucr-testkit", "--bin", "confine")
        self.output.mkdir(parents=True, exist_ok=True)
        # -O3 vectorizes the loop that reads touched buffers, as rustc does ucr-bench's.
        run("cc", "-O3", SOURCES / "limits.c", "-o", self.output / "limits")
        for name in ("ompi", "mpich"):
            lib = PEERS / name / "lib"
            mpi = (f"-I{PEERS / name / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lmpi")
            source = (SOURCES / "mpi_pt2pt.c", "-Wl,--allow-shlib-undefined")
            run("cc", "-O3", *source, *mpi, "-o", self.output / f"mpi_pt2pt-{name}")


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=REPOSITORY, check=True, stdout=sys.stderr)

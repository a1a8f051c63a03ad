"""Installs and builds everything that a comparison runs."""

import json
import os
import shutil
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


@cache
def compiler() -> str:
    """Its version. A baseline that another compiler built would not be a fair one."""
    return subprocess.check_output(["rustc", "--version"], cwd=REPOSITORY, text=True).split()[1]


def resolve_commit(revision: str) -> str | None:
    """The short hash of the commit that `revision` names, if it names one."""
    command = ["git", "rev-parse", "--quiet", "--short", "--verify", "--end-of-options"]
    command.append(f"{revision}^{{commit}}")
    found = subprocess.run(command, cwd=REPOSITORY, check=False, capture_output=True, text=True)
    return found.stdout.strip() if found.returncode == 0 else None


@dataclass(frozen=True)
class Workspace:
    """Where the programs are once `prepare` has run."""

    release: bool

    @property
    def output(self) -> Path:
        return target_directory() / "compare"

    @property
    def profile(self) -> str:
        return "release" if self.release else "debug"

    @property
    def ucr_bench(self) -> Path:
        return target_directory() / self.profile / "ucr-bench"

    @property
    def ucr_run(self) -> Path:
        return target_directory() / self.profile / "ucr-run"

    def ucr_bench_of(self, commit: str) -> Path:
        return self.output / "baseline" / f"{commit}-{self.profile}-{compiler()}" / "ucr-bench"

    @property
    def confine(self) -> Path:
        return target_directory() / "debug" / "confine"

    def prepare(self) -> None:
        run(REPOSITORY / "tools/install-peers", "ompi", "mpich")
        if not (VENV / "bin/pip").exists():
            run(sys.executable, "-m", "venv", VENV)
        pip = (VENV / "bin/pip", "--quiet", "--disable-pip-version-check")
        run(*pip, "install", "--requirement", SOURCES / "requirements.txt")
        run("cargo", "build", "--quiet", "--package", "ucr-testkit", "--bin", "confine")
        self.output.mkdir(parents=True, exist_ok=True)
        # -O3 vectorizes the loop that reads touched buffers, as rustc does ucr-bench's.
        run("cc", "-O3", SOURCES / "limits.c", "-o", self.output / "limits")
        for name in ("ompi", "mpich"):
            lib = PEERS / name / "lib"
            mpi = (f"-I{PEERS / name / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lmpi")
            for program in ("mpi_pt2pt", "mpi_collectives"):
                source = (SOURCES / f"{program}.c", "-Wl,--allow-shlib-undefined")
                run("cc", "-O3", *source, *mpi, "-o", self.output / f"{program}-{name}")
        lib = PEERS / "ompi/lib"
        ucx = (f"-I{PEERS / 'ompi/include'}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lucp", "-lucs")
        source = (SOURCES / "ucx_company.c", "-Wl,--allow-shlib-undefined")
        run("cc", "-O3", *source, *ucx, "-o", self.output / "ucx_company")

    def build_ucr_bench(self, *options: str | Path) -> None:
        self.build("--bin", "ucr-bench", *options)

    def build_drop_in(self) -> None:
        self.build("--package", "ucr-ucp")

    def build(self, *options: str | Path) -> None:
        run("cargo", "build", *(["--release"] if self.release else []), *options)

    def prepare_baseline(self, commit: str) -> None:
        """Builds a commit's ucr-bench, unless an earlier run has."""
        program = self.ucr_bench_of(commit)
        if program.exists():
            return
        source, target = self.output / "baseline/source", self.output / "baseline/target"
        shutil.rmtree(source, ignore_errors=True)
        source.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY)
        # With the commit's own dates, cargo could take another commit's build to be current.
        subprocess.run(["tar", "--extract", "--touch"], input=archive, cwd=source, check=True)
        manifest = source / "Cargo.toml"
        self.build_ucr_bench("--locked", "--manifest-path", manifest, "--target-dir", target)
        program.parent.mkdir(exist_ok=True)
        (target / self.profile / "ucr-bench").rename(program)


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=REPOSITORY, check=True, stdout=sys.stderr)

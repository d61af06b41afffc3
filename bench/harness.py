"""Holds what the benchmarks share: two cores, measured child processes, and the table of results."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CORES = 2
# This makes PyTorch ask for transparent huge pages for its large tensors.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}


@dataclass(frozen=True)
class Finished:
    """Describes a child process that has succeeded."""

    started: float  # This is in Unix seconds.
    peak_mib: float
    stdout: str

    def result(self) -> Any:
        """Returns the JSON on the last line of its output."""
        return json.loads(self.stdout.splitlines()[-1])


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def built(name: str) -> Path:
    """Returns the path of a built program, which must exist."""
    path = ROOT / "build" / "cpu" / name
    if not path.exists():
        sys.exit(f"{path} is missing. Run scripts/build first")
    return path


def environment(name: str) -> Path:
    """Returns the prefix of cmake/environment-NAME.yml, which is created if need be."""
    script = 'source "$0" && environment "$1"'
    return Path(
        subprocess.check_output(["bash", "-c", script, ROOT / "scripts/lib/environment.sh", name], text=True).strip()
    )


def peers_library(name: str) -> str:
    """Returns the path of a library of the peers' environment, which must exist."""
    library = Path(sys.prefix) / "lib" / name
    if not library.exists():
        sys.exit(f"{library} is missing. Run this with the Python of cmake/environment-peers.yml")
    return str(library)


def tcmalloc() -> dict[str, str]:
    return {"LD_PRELOAD": peers_library("libtcmalloc.so")}


def fastest_pytorch() -> dict[str, str]:
    """Returns the variables under which PyTorch is fastest on this processor.

    tcmalloc and huge pages spare it the page faults of each large tensor. MKL leaves AVX-512 unused on AMD processors,
    so OpenBLAS takes over the matrix products there, at twice the rate. It has to be told which kernels fit.
    """
    about = Path("/proc/cpuinfo").read_text()
    if "AuthenticAMD" not in about or "avx512f" not in about:
        return HUGE_PAGES | tcmalloc()
    return HUGE_PAGES | {
        "LD_PRELOAD": f"{peers_library('libtcmalloc.so')} {built('libbench_openblas.so')}",
        "PEER_OPENBLAS": peers_library("libopenblas.so.0"),
        "OPENBLAS_CORETYPE": "SkylakeX",
    }


def run(command: Sequence[str | Path], variables: Mapping[str, str] | None = None) -> Finished:
    """Runs a command on the benchmark's cores, and exits if it fails.

    A child's peak memory starts at its parent's, so the caller must not have imported torch.
    """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    threads = {"OMP_NUM_THREADS": str(CORES), "MKL_NUM_THREADS": str(CORES)}
    given = {**os.environ, **threads, **(variables or {})}
    started = time.time()
    with subprocess.Popen(command, env=given, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout is not None
        stdout = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        sys.exit(f"{stdout}{' '.join(map(str, command))} ended with status {child.returncode}")
    return Finished(started, usage.ru_maxrss / 1024, stdout)


def sets(settings: Mapping[str, Any]) -> list[str]:
    """Returns the arguments that set these keys of a run file."""
    return [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value, default=str)}")]


def read_jsonl(path: Path) -> list[Any]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_jsonl(path: Path, rows: Sequence[Any]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def print_table(columns: Mapping[str, Mapping[str, float]], ratios: bool = True) -> None:
    """Prints a column per contestant and, where there are two, their ratio both ways."""
    table = dict(columns)
    rows = list(next(iter(columns.values())))
    if ratios and len(columns) == 2:
        first, second = columns
        for over, under in ((first, second), (second, first)):
            table[f"{over} / {under}"] = {
                row: columns[over][row] / columns[under][row] if columns[under][row] else float("inf") for row in rows
            }
    width = max(map(len, rows))
    widths = {name: max(16, len(name) + 2) for name in table}
    print(" " * width + "".join(f"{name:>{widths[name]}}" for name in table))
    for row in rows:
        print(f"{row:<{width}}" + "".join(f"{column[row]:>{widths[name]}.2f}" for name, column in table.items()))

"""Installs the wheel in build/wheel into a temporary folder, and runs one part of the checks for a GPU.

Each part ends within 8 minutes. Each step has a time limit, and a failure does not stop the others. All output goes to
PART.log, and the table that is printed last also goes to PART.md.

The steps of `right` pass under these conditions:
- troupe doctor: every kernel passes its check.
- SGD under train and under launch: three steps change the weights as transformers does, within 0.1% in float32 and 10%
  in bfloat16, and the weights travel in device memory.
- the offline example: the held-out reward rises by 0.4.
- the GPU tests: tests/gpu passes, which covers each kernel, training, decoding, NCCL and offload. Tests that need more
  GPUs skip.
- colocation: each role frees at least half the size of the weights when it offloads.
- a killed sampler: it is replaced with a cache of the same size, and the run goes on.
- a resume: two steps of AdamW on Parquet rows, a resume and two more steps match transformers.

The steps of `fast` use random weights in the shapes of Qwen2.5-0.5B and 1.5B, with the default settings:
- the output layer: it is timed with TMA, without it and in plain LibTorch, at temperature 1.5, and its peak memory is
  taken beside the inputs. The backward time is that of a whole pass less the forward one. The sizes, as tokens x hidden
  x vocabulary, are 1937 x 3584 x 152064, 2169 x 896 x 151936, 1530 x 2048 x 32256, 1388 x 4096 x 102400 and 8192 x 4096
  x 102400. The Hopper kernel is timed in tiles of 128 x 192 too, beside the 64 x 256 that runs use.
- decoding: the time is the median of 48 steps, at batches of 1 to 256 and contexts of 1,024 and 4,096 tokens. The share
  of the bandwidth counts one read of the weights and the cache, against a copy of 1 GiB.
- training: forward and backward passes run over groups of 8 x 512 tokens. The share counts only the products that the
  result needs, against a product of 8,192 cubed. One layer's attention is also timed alone, in cuDNN and in flash
  attention.
- a whole step: it has 32 prompts x 8 samples x 512 tokens. The time is the mean of three steps, after the first one
  on-policy and after the first three at staleness 2. The peer is bench/plain_grpo.py, a transformers loop that is timed
  after a warm-up.

These are the goals on an H100, and none has been measured:
- Decoding takes 75% of the memory's bandwidth at 64 sequences of 4,096 tokens.
- Training 1.5B reaches 50% of the rate of a large product, and the output layer 85% of it.
- A whole step is five times as fast as the plain loop.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[2]
# A part ends within this time, and each step that is still to come keeps the reserve.
PART_SECONDS, RESERVE_SECONDS = 465, 20
# A step's lines that start with this go into the table.
RESULT = "= "


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    command: list[str | Path]


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    seconds: float
    results: list[str]


def right_steps(work: Path) -> list[Step]:
    def test(name: str, seconds: float, selection: str) -> Step:
        options: list[str | Path] = ["-s", "--tb=short", "--basetemp", work / "pytest", "-k", selection]
        return Step(name, seconds, [sys.executable, "-m", "pytest", "tests/product", *options])

    return [
        Step("troupe doctor", 120, [work / "site/bin/troupe", "doctor"]),
        test("SGD under train", 100, "sgd and train"),
        test("SGD under launch", 120, "sgd and launch"),
        test("the offline example", 60, "offline"),
        test("the GPU tests", 180, "compiled"),
        test("colocation", 80, "colocat"),
        test("a killed sampler", 100, "killed"),
        test("a resume", 80, "resume"),
    ]


def fast_steps(work: Path, tokenizer: Path, size: str) -> list[Step]:
    bench, step = work / "checks/bench_gpu", ROOT / "bench/gpu_step.py"
    models = {name: work / name for name in (["small"] if size == "small" else ["0.5B", "1.5B"])}
    steps = [
        Step("model folders", 30, [sys.executable, step, "prepare", tokenizer, *models.values()]),
        Step("the output layer", 90, [bench, size, "head"]),
    ]
    for name, model in models.items():
        steps += [
            Step(f"decoding, {name}", 90, [bench, size, "decode", model]),
            Step(f"training, {name}", 60, [bench, size, "train", model]),
            Step(f"a whole step, {name}", 200, [sys.executable, step, "race", model, work / "site/bin/troupe"]),
        ]
    return steps


def install_step(work: Path, wheel: Path) -> Step:
    script = '"$0" -m pip install --no-index --no-deps --target "$1/site" "$2" && tar -xzf "$3" -C "$1/checks"'
    (work / "checks").mkdir()
    return Step("installing", 60, ["sh", "-c", script, sys.executable, work, wheel, wheel.with_name("checks.tar.gz")])


def set_variables(work: Path, rehearse: bool) -> None:
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [str(work / "site"), os.environ.get("PYTHONPATH")])),
        PYTHONDONTWRITEBYTECODE="1",
        PYTHONUNBUFFERED="1",
        TROUPE_PROGRAM=str(work / "site/bin/troupe"),
        TROUPE_GPU_TESTS=str(work / "checks/test_gpu"),
        TROUPE_DEVICE="cpu" if rehearse else "cuda",
        TROUPE_CHECKOUT=str(ROOT),
        TROUPE_CACHE=str(work / "cache"),
        UCX_NET_DEVICES="lo",
        NCCL_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )


def wrap_checks(work: Path) -> None:
    """Makes each program of checks.tar.gz start with the libraries of the installed wheel, as its command does."""
    script = "from troupe.__main__ import library_folders; print(*library_folders(), sep=':')"
    found = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, cwd=work).stdout.strip()
    os.environ["TROUPE_LIBRARIES"] = f"{found}:{work}/site/troupe/lib/troupe/lib:{work}/checks"
    for program in [*work.glob("checks/test_gpu"), *work.glob("checks/bench_gpu")]:
        program.rename(program.with_suffix(".bin"))
        program.write_text('#!/bin/sh\nLD_LIBRARY_PATH="$TROUPE_LIBRARIES:$LD_LIBRARY_PATH" exec "$0.bin" "$@"\n')
        program.chmod(0o755)


def run(step: Step, seconds: float, log: TextIO) -> Outcome:
    print(f"\n## {step.name}: {' '.join(map(str, step.command))}", file=log, flush=True)
    first, started = log.tell(), time.monotonic()
    try:
        process = subprocess.Popen(
            step.command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    except OSError as error:
        return Outcome(step.name, "FAILED", 0, [str(error)])
    try:
        status = process.wait(seconds)
        verdict = "passed" if status == 0 else f"FAILED with status {status}"
    except subprocess.TimeoutExpired:
        verdict = "TIMED OUT"
    finally:
        # What it has started goes too, or the next step would find the GPU taken.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    lines = Path(log.name).read_bytes()[first:].decode(errors="replace").splitlines()
    if verdict != "passed":
        print(*(ascii(line[:200])[1:-1] for line in lines[-12:]), sep="\n", file=sys.stderr)
    results = [line.removeprefix(RESULT) for line in lines if line.startswith(RESULT)]
    return Outcome(step.name, verdict, time.monotonic() - started, results)


def table(outcomes: list[Outcome]) -> str:
    rows = ["| step | verdict | seconds | results |", "|---|---|---|---|"]
    for outcome in outcomes:
        first, *others = outcome.results or [""]
        rows.append(f"| {outcome.name} | {outcome.verdict} | {outcome.seconds:.0f} | {first} |")
        rows += [f"| | | | {result} |" for result in others]
    return "\n".join(rows) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("part", choices=["right", "fast"])
    parser.add_argument("logs", type=Path, help="the folder that gets PART.log and PART.md")
    parser.add_argument("--tokenizer", type=Path, help="any byte-level tokenizer.json; the part `fast` needs one")
    parser.add_argument("--rehearse", action="store_true", help="runs on the CPU, at small sizes")
    parser.add_argument("--only", default="", help="runs just the steps with this in their name")
    arguments = parser.parse_args()
    if arguments.part == "fast" and not (arguments.tokenizer and arguments.tokenizer.is_file()):
        parser.error("the part `fast` needs --tokenizer with the path of a tokenizer.json")
    if not list(ROOT.glob("build/wheel/*.whl")) or not (ROOT / "build/wheel/checks.tar.gz").exists():
        parser.error("build/wheel is missing. Run scripts/wheel where there is a network, and bring that folder here")
    if not arguments.rehearse and not (Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi")):
        parser.error("this host has no NVIDIA driver. Add --rehearse to run the steps on the CPU")
    return arguments


def main() -> int:
    arguments, deadline = parse_arguments(), time.monotonic() + PART_SECONDS
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="troupe-gpu-check-") as temporary,
        (arguments.logs / f"{arguments.part}.log").open("w") as log,
    ):
        work = Path(temporary)
        set_variables(work, arguments.rehearse)
        if arguments.part == "right":
            steps = right_steps(work)
        else:
            steps = fast_steps(work, arguments.tokenizer.resolve(), "small" if arguments.rehearse else "full")
        steps = [step for step in steps if arguments.only in step.name or step.name == "model folders"]
        install = install_step(work, next(ROOT.glob("build/wheel/*.whl")))
        outcomes = [run(install, install.seconds, log)]
        wrap_checks(work)
        for index, step in enumerate(steps, 1):
            left = deadline - time.monotonic() - RESERVE_SECONDS * (len(steps) - index)
            outcomes.append(run(step, min(step.seconds, left), log))
            print(f"{step.name}: {outcomes[-1].verdict}", file=sys.stderr)
            (arguments.logs / f"{arguments.part}.md").write_text(table(outcomes))
    print("\nA rehearsal on the CPU, whose figures say nothing of a GPU.\n" if arguments.rehearse else "")
    print(table(outcomes), end="")
    return 0 if all(outcome.verdict == "passed" for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())

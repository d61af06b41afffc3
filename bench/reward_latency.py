#!/usr/bin/env python3
"""Measures how much of a reward's latency each mode hides, where that latency equals the standard step's compute.

The reward is a Python function that sleeps for as long as an on-policy step takes. Each mode runs with and without that
wait, and the hidden share is the part of it that the steps do not grow by. The script reports that for the steady
steps, and for the whole run with its first and last steps.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import harness
import standard_step

# It waits as for a remote judge, on no core. Its scores differ, so that every group is trained.
REWARD = """
import asyncio, zlib

async def compute_score(solution_str, latency):
    await asyncio.sleep(latency)
    return zlib.crc32(solution_str.encode()) / 2**32
"""
STALENESS = {"on-policy": 0, "asynchronous": 2}
# The asynchronous mode fills its pipeline in the first steps, and samples nothing in the last.
EDGE_STEPS = 3


def seconds_per_step(run_file: Path, mode: str, latency: float, steps: int) -> tuple[float, float]:
    """Returns the seconds per step, first without the edge steps and then over the whole run."""
    edge = EDGE_STEPS if STALENESS[mode] else 1
    last = edge + steps
    folder = run_file.with_name("run")
    settings = {
        "sync.max_staleness": STALENESS[mode],
        "trainer.steps": last + (edge if STALENESS[mode] else 0),
        "reward.kwargs": {"latency": latency},
        "run.dir": str(folder),
    }
    harness.run([harness.built("troupe"), "train", run_file, *harness.sets(settings)])
    metrics = harness.read_jsonl(folder / "metrics.jsonl")
    shutil.rmtree(folder)
    if any(line["equal_reward_groups"] or line["unscored_samples"] for line in metrics):
        sys.exit("some samples were not trained, which would flatter the run")
    elapsed = [line["elapsed_seconds"] for line in metrics]
    steady = (elapsed[last - 1] - elapsed[edge - 1]) / steps
    harness.say(f"{mode}, latency {latency:.2f} s: {steady:.2f} s per step")
    return steady, elapsed[-1] / len(elapsed)


def figures(instant: tuple[float, float], slow: tuple[float, float], latency: float) -> dict[str, float]:
    return {
        "seconds per step, instant reward": instant[0],
        "seconds per step, slow reward": slow[0],
        "latency hidden, %": 100 * (1 - (slow[0] - instant[0]) / latency),
        "the same with the first and last steps, %": 100 * (1 - (slow[1] - instant[1]) / latency),
    }


def race(steps: int, short: bool) -> dict[str, dict[str, float]]:
    model = standard_step.fetch_model()
    prompts = standard_step.make_prompts(model, (steps + 2 * EDGE_STEPS) * standard_step.PROMPTS_PER_STEP)
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        (folder / "reward.py").write_text(REWARD)
        run_file = standard_step.write_run_file(folder, model, steps, seed=0)
        run = json.loads(run_file.read_text())
        run["reward"] = {"type": "python", "path": "reward.py", "interpreter": sys.executable, "timeout_seconds": 3600}
        if short:
            run["trainer"]["prompts_per_step"], run["rollout"]["max_new_tokens"] = 1, 8
        run_file.write_text(json.dumps(run))

        # A step's compute is its time in on-policy mode. Each mode's two runs follow each other, as speeds drift.
        columns, latency = {}, 0.0
        for mode in STALENESS:
            instant = seconds_per_step(run_file, mode, 0, steps)
            latency = latency or instant[0]
            columns[mode] = figures(instant, seconds_per_step(run_file, mode, latency, steps), latency)
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=9, help="timed steps per run (default: %(default)s)")
    parser.add_argument("--short", action="store_true", help="one prompt a step, and completions of 8 tokens")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    harness.print_table(race(arguments.steps, arguments.short), ratios=False)


if __name__ == "__main__":
    main()

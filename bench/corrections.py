#!/usr/bin/env python3
"""Compares two corrections for stale samples, a truncated importance weight and a wide mask, on both built-in tasks.

The mask is that of TRL's asynchronous trainer. Each task runs with its defaults, at staleness 8, and at ten times its
learning rate. A figure is the reward of the last 10 steps, as the mean and the deviation of three seeds.
"""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import harness

SEEDS, LAST = 3, 10
# This maps each example to its learning rate.
TASKS = {"offline": 1e-3, "quickstart": 1e-5}
CORRECTIONS: dict[str, dict[str, Any]] = {
    "truncated at 2": {"importance_cap": 2},
    "masked outside 0.5 to 5": {"importance_cap": 0, "importance_mask": "token", "mask_low": 0.5, "mask_high": 5},
}
# Each condition gives the staleness and the factor on the learning rate.
CONDITIONS = {"default": (2, 1), "staleness 8": (8, 1), "ten times the rate": (2, 10)}


def final_reward(folder: Path, task: str, condition: str, correction: str, seed: int) -> float:
    run = folder / "_".join([task, condition, correction, str(seed)]).replace(" ", "-")
    if not (run / "done").exists():
        staleness, factor = CONDITIONS[condition]
        settings = {f"algorithm.{key}": value for key, value in CORRECTIONS[correction].items()}
        settings |= {"sync.max_staleness": staleness, "trainer.learning_rate": factor * TASKS[task]}
        settings |= {"run.dir": run, "run.seed": seed, "validation.at_start": False, "validation.max_prompts": 1}
        harness.run([harness.built("troupe"), "train", harness.ROOT / f"examples/{task}.json", *harness.sets(settings)])
        for weights in ("final", "checkpoints"):
            shutil.rmtree(run / weights)
        (run / "done").touch()
    return float(mean(step["reward_mean"] for step in harness.read_jsonl(run / "metrics.jsonl")[-LAST:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the runs, so that the same command goes on after a break")
    print(f"| the reward of the last {LAST} steps | {' | '.join(CORRECTIONS)} |\n|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as scratch:
        folder = (parser.parse_args().folder or Path(scratch)).absolute()
        for task, condition in itertools.product(TASKS, CONDITIONS):
            ends = [[final_reward(folder, task, condition, one, seed) for seed in range(SEEDS)] for one in CORRECTIONS]
            cells = " | ".join(f"{mean(seeds):.2f} ± {stdev(seeds):.2f}" for seeds in ends)
            print(f"| {task}, {condition} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Trains the quickstart for three seeds in TRL, and in Troupe on-policy and at staleness 2, and plots the rewards.

TRL gets the same prompts in the same order, and the same hyperparameters.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import harness
from matplotlib.figure import Figure

SEEDS, LAST = 3, 10
REWARD_TO_REACH, REWARD_STEPS = 0.6, 5
# Each mode gives the staleness, and whether the objective is decoupled.
MODES = {
    "Troupe, on-policy": (0, False),
    "Troupe, staleness 2": (2, False),
    "Troupe, staleness 2, decoupled": (2, True),
}


def has_learnt(steps: list[Any]) -> bool:
    last = [step["reward_mean"] for step in steps[-REWARD_STEPS:]]
    return len(last) == REWARD_STEPS and mean(last) >= REWARD_TO_REACH


def troupe(folder: Path, seed: int, staleness: int, decoupled: bool) -> list[Any]:
    run = folder / f"staleness{staleness}{'_decoupled' * decoupled}_seed{seed}"
    if not (run / "config.json").exists() or (run / "checkpoints").exists():
        settings = {"run.seed": seed, "run.dir": run, "sync.max_staleness": staleness, "run.log_groups_per_step": 1000}
        words = harness.sets(settings | {"algorithm.decoupled": decoupled})
        harness.run([harness.built("troupe"), "train", harness.ROOT / "examples/quickstart.json", *words])
        for weights in ("final", "checkpoints"):
            shutil.rmtree(run / weights)
    held_out = " to ".join(f"{line['reward_mean']:.2f}" for line in harness.read_jsonl(run / "validation.jsonl"))
    print(f"{run.name}: held-out reward {held_out}")
    return harness.read_jsonl(run / "metrics.jsonl")


def trl(folder: Path, seed: int, *options: str) -> Any:
    """Returns the metrics of TRL's run on the prompts of that seed's on-policy run."""
    result = folder / f"trl_seed{seed}.json"
    if not result.exists():
        command: list[str | Path] = [
            sys.executable,
            harness.ROOT / "bench/trl_learning.py",
            folder / f"staleness0_seed{seed}",
            *options,
        ]
        result.write_text(json.dumps(harness.run(command, harness.fastest_pytorch()).result()))
    return json.loads(result.read_text())


def all_runs(folder: Path) -> dict[str, list[Any]]:
    """Returns the metrics of each step, by contestant and seed."""
    runs = {name: [troupe(folder, seed, *mode) for seed in range(SEEDS)] for name, mode in MODES.items()}
    return runs | {"TRL": [trl(folder, seed) for seed in range(SEEDS)]}


def plot(curves: dict[str, list[list[float]]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, seeds in curves.items():
        by_step = list(zip(*seeds, strict=True))
        steps = range(1, len(by_step) + 1)
        axes.plot(steps, [mean(one) for one in by_step], label=name)
        axes.fill_between(steps, [min(one) for one in by_step], [max(one) for one in by_step], alpha=0.15)
    axes.set(xlabel="step", ylabel="reward: mean and range of three seeds", ylim=(0, 1))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the runs, so that the same command goes on after a break")
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as scratch:
        runs = all_runs((parser.parse_args().folder or Path(scratch)).absolute())
    curves = {name: [[step["reward_mean"] for step in run] for run in seeds] for name, seeds in runs.items()}
    plot(curves, harness.ROOT / "docs/learning.png")
    for name, seeds in curves.items():
        ends = [mean(curve[-LAST:]) for curve in seeds]
        each = ", ".join(f"{end:.2f}" for end in ends)
        print(f"{name}: reward of the last {LAST} steps {mean(ends):.2f} ± {stdev(ends):.2f} ({each})")


if __name__ == "__main__":
    main()

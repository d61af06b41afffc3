#!/usr/bin/env python3
"""Trains the quickstart for three seeds, and prints what each gained on its own samples and on held-out prompts."""

import tempfile
from pathlib import Path
from statistics import mean

import harness


def main() -> None:
    columns = {}
    for seed in range(3):
        with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
            settings = ["--set", f"run.seed={seed}", "--set", f"run.dir={folder}"]
            harness.run([harness.built("troupe"), "train", harness.ROOT / "examples/quickstart.json", *settings])
            metrics = harness.read_jsonl(Path(folder) / "metrics.jsonl")
            before, after = harness.read_jsonl(Path(folder) / "validation.jsonl")
        columns[f"seed {seed}"] = {
            "reward, first 5 steps": mean(line["reward_mean"] for line in metrics[:5]),
            "reward, last 5 steps": mean(line["reward_mean"] for line in metrics[-5:]),
            "held-out, before": before["reward_mean"],
            "held-out, after": after["reward_mean"],
            "seconds of training": metrics[-1]["elapsed_seconds"],
        }
    harness.print_table(columns)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Takes one epoch of SFT on rows of uneven length, in Troupe and in TRL's SFTTrainer.

Prompts have 16 to 96 tokens, and completions a log-normal length with a median of 90. TRL packs them to 512 tokens,
which is faster than 1,024. Troupe has its default micro-batches.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import harness
import standard_step

ROWS_PER_STEP, LONGEST_ROW = 16, 512


def uneven_rows(model: Path, count: int) -> list[Any]:
    """Prompts have 16 to 96 tokens. The completions' lengths are log-normal, with a median of 90."""
    dice, rows = random.Random(0), []
    for text in standard_step.make_prompts(model, count, LONGEST_ROW - 1):
        words = [" " + word for word in text.split()]
        start = dice.randint(16, 96)
        end = start + 1 + int(90 * dice.lognormvariate(0, 0.8))
        rows.append({"prompt": "".join(words[:start]), "completion": "".join(words[start:end])})
    return rows


def run_trl(path: Path, *options: str) -> harness.Finished:
    peer = Path(__file__).with_name("trl_trainers.py")
    return harness.run([sys.executable, peer, path, *options], harness.fastest_pytorch())


def compare_curves(ours: list[Any], theirs: list[Any]) -> None:
    pairs = [(one["loss"], other["loss"]) for one, other in zip(ours, theirs, strict=True)]
    for step, (one, other) in enumerate(pairs, 1):
        print(f"step {step}: loss {one:.5f} in Troupe, {other:.5f} in TRL")
    print(f"the largest difference is {max(abs(one - other) for one, other in pairs):.1e}")


def write_run(folder: Path, steps: int, given_rows: Path | None) -> Path:
    model, count = standard_step.fetch_model(), steps * ROWS_PER_STEP
    rows = harness.read_jsonl(given_rows)[:count] if given_rows else uneven_rows(model, count)
    harness.write_jsonl(folder / "train.jsonl", rows)
    trainer = {"steps": steps, "prompts_per_step": ROWS_PER_STEP, "learning_rate": 1e-4}
    run = {
        "model": {"path": str(model), "device": "cpu", "dtype": "float32"},
        "data": {"train": str(folder / "train.jsonl"), "shuffle": False},
        "algorithm": {"name": "sft"},
        "trainer": trainer | {"weight_decay": 0, "max_grad_norm": 1.0},
        "run": {"dir": str(folder / "run"), "seed": 0},
    }
    (folder / "run.json").write_text(json.dumps(run))
    return folder / "run.json"


def run_troupe(path: Path) -> tuple[harness.Finished, list[Any]]:
    return harness.run([harness.built("troupe"), "train", path]), harness.read_jsonl(path.parent / "run/metrics.jsonl")


def race(steps: int, pack: int = 512, rows: Path | None = None) -> dict[str, dict[str, float]]:
    """The seconds are those of the epoch over Troupe's steps. TRL makes no more updates."""
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        path = write_run(Path(temporary), steps, rows)
        runs = {"troupe": run_troupe(path)}
        peer = run_trl(path, f"--pack={pack}", "--micro-batch=1")
        runs["trl"] = peer, peer.result()
    tokens = sum(line["prompt_tokens"] + line["completion_tokens"] for line in runs["troupe"][1])
    if (theirs := runs["trl"][1][-1]["num_tokens"]) != tokens:
        sys.exit(f"TRL has trained on {theirs} tokens, and Troupe on {tokens}")
    return {
        name: {"seconds per step": metrics[-1]["elapsed_seconds"] / steps, "peak memory, GiB": process.peak_mib / 1024}
        for name, (process, metrics) in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="steps of 16 rows (default: %(default)s)")
    parser.add_argument("--rows", type=Path, help="JSON lines with a prompt and a completion, in place of random words")
    parser.add_argument("--pack", type=int, default=512, help="the length that TRL packs to (default: %(default)s)")
    parser.add_argument("--curve", action="store_true", help="compares the losses, with TRL's rows in Troupe's order")
    arguments = parser.parse_args()
    if not arguments.curve:
        return harness.print_table(race(arguments.steps, arguments.pack, arguments.rows))
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        path = write_run(Path(temporary), arguments.steps, arguments.rows)
        return compare_curves(run_troupe(path)[1], run_trl(path, "--micro-batch=1").result())


if __name__ == "__main__":
    main()

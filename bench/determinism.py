#!/usr/bin/env python3
"""Times the standard step with and without run.deterministic, in turns on the same two cores.

Each mode runs twice by default, and its best run counts. The time per step is that of the whole run over its steps.
"""

import argparse
import json
import tempfile
from pathlib import Path

import harness
import standard_step


def seconds_per_step(run_file: Path, deterministic: bool, turn: int) -> float:
    """Times a whole run. It also reports the groups with equal rewards, which are not trained and so save time."""
    folder = run_file.with_name(f"{deterministic}_{turn}")
    settings = harness.sets({"run.deterministic": deterministic, "run.dir": folder})
    harness.run([harness.built("troupe"), "train", run_file, *settings])
    metrics = harness.read_jsonl(folder / "metrics.jsonl")
    standard_step.check_work("Troupe", metrics, len(metrics))
    seconds: float = metrics[-1]["elapsed_seconds"] / len(metrics)
    skipped = sum(line["equal_reward_groups"] for line in metrics)
    harness.say(f"deterministic {deterministic}: {seconds:.2f} s per step, {skipped} groups with equal rewards")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="steps per run (default: %(default)s)")
    parser.add_argument("--turns", type=int, default=2, help="runs of each; the best counts (default: %(default)s)")
    arguments = parser.parse_args()
    model = standard_step.fetch_model()
    prompts = standard_step.make_prompts(model, arguments.steps * standard_step.PROMPTS_PER_STEP)
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        run_file = standard_step.write_run_file(folder, model, arguments.steps, seed=0)
        turns = [[seconds_per_step(run_file, mode, turn) for mode in (True, False)] for turn in range(arguments.turns)]
    best = [{"seconds per step": min(times)} for times in zip(*turns, strict=True)]
    harness.print_table(dict(zip(["deterministic", "asynchronous"], best, strict=True)))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Measures the bytes and the time of a sync over TCP, with only the changes and with whole versions."""

import statistics
import tempfile
from pathlib import Path

import harness
import standard_step

STEPS = 30
# It is on-policy, so nothing else computes during a transfer.
SETTINGS = {"rollout.dtype": "bfloat16", "sync.max_staleness": 0, "checkpoint.every_steps": 0}
WORK = standard_step.Workload(prompts=2, prompt_tokens=16, lengths=(8,))


def measure(folder: Path, model: Path, seed: int, delta: bool) -> dict[str, float]:
    run_file = standard_step.write_run_file(folder, model, STEPS, seed, WORK)
    command: list[str | Path] = [harness.built("troupe"), "launch", run_file]
    harness.run(
        [*command, *harness.sets(SETTINGS | {"sync.delta": delta})], {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    )
    events = harness.read_jsonl(run_file.with_suffix("") / "events.jsonl")
    # The first two versions go whole.
    pulls = [one for one in events if (one["event"], one["role"]) == ("pulled", "rollout") and one["version"] > 1]
    return {
        "median MiB": statistics.median(pull["bytes"] for pull in pulls) / 2**20,
        "most MiB": max(pull["bytes"] for pull in pulls) / 2**20,
        "median ms": 1e3 * statistics.median(pull["seconds"] for pull in pulls),
    }


def race() -> dict[str, dict[str, float]]:
    model = standard_step.fetch_model()
    prompts = standard_step.make_prompts(model, STEPS * WORK.prompts, WORK.prompt_tokens)
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        harness.write_jsonl(folder / "train.jsonl", [{"prompt": prompt} for prompt in prompts])
        return {"changes": measure(folder, model, 0, True), "whole": measure(folder, model, 1, False)}


if __name__ == "__main__":
    harness.print_table(race())

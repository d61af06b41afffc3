#!/usr/bin/env python3
"""Measures memory: loading and activation checkpointing beside transformers, and whole runs beside `troupe check`.

`predict` compares the estimate of `troupe check` with the peak resident set of real runs, in each layout of RUNS. A run
takes 3 standard steps of 2 prompts x 8 completions.

`loading` loads Qwen2.5-0.5B's shape from a bfloat16 file into float32, fully sharded on 1, 2 and 4 ranks. The peer runs
from_pretrained on each rank at once. Memory is the peak resident set of the largest process, which for the peer
includes the file that it maps. Troupe's time includes a sampler that loads the whole model on the same cores.

`checkpointing` runs SmolLM2-135M forward and backward on 8 sequences of 512 tokens, with logits for half of the tokens.
Memory is the rise of the resident set above weights and gradients, and the time is the better of two passes.
transformers runs with tcmalloc and huge pages.

`context` trains the small hybrid on one trajectory of 8,192 tokens, with 1, 2 and 4 context-parallel ranks.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import standard_step

PEERS = Path(__file__).with_name("memory_peers.py")
Rows = dict[str, dict[str, float]]
SHARDED = {"trainer.ranks": 4, "trainer.shard": "full"}
# Each run has a command and its changes to the standard step.
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("launch", {}),
    "on-policy, one process": ("train", {"sync.max_staleness": 0}),
    "colocated": ("launch", {"cluster.colocate": True}),
    "colocated, one process": ("train", {"cluster.colocate": True}),
    "offloaded": ("launch", {"trainer.offload": ["parameters", "optimizer"], "rollout.offload": ["parameters"]}),
    "mid-run checkpoint": ("launch", {"checkpoint.every_steps": 1}),
    "2 x optimizer": ("launch", {"trainer.ranks": 2, "trainer.shard": "optimizer"}),
    "4 x full": ("launch", SHARDED),
    "3 x 2, layer": (
        "launch",
        SHARDED | {"trainer.tensor_parallel": 3, "trainer.ranks": 6, "trainer.activation_checkpointing": ["layer"]},
    ),
    "bfloat16": ("launch", {"model.dtype": "bfloat16"}),
    "hybrid": ("launch", {}),
    "hybrid, layer": ("launch", {"trainer.activation_checkpointing": ["layer"]}),
    "experts": ("launch", {}),
    "experts, 4 expert-parallel": (
        "launch",
        {"trainer.ranks": 4, "trainer.expert_parallel": 4, "rollout.tensor_parallel": 2},
    ),
    "experts, all ways": (
        "launch",
        SHARDED | {"trainer.expert_parallel": 2, "trainer.context_parallel": 2, "rollout.update_in_place": True},
    ),
    "3 context-parallel": ("launch", {"trainer.ranks": 3, "trainer.context_parallel": 3, "rollout.tensor_parallel": 3}),
    "LoRA, KL": ("launch", {"lora.rank": 16, "algorithm.kl_coef": 0.01}),
}


def print_rows(rows: Rows) -> None:
    """Prints a line per row, with the columns that it has."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(" " * 30 + "".join(f"{column:>20}" for column in columns))
    for name, row in rows.items():
        print(f"{name:<30}" + "".join(f"{row[column]:>20.2f}" if column in row else " " * 20 for column in columns))


def states(run_dir: Path, role: str) -> list[Any]:
    events = harness.read_jsonl(run_dir / "events.jsonl")
    return [event for event in events if event["role"] == role and "memory_mib" in event]


def loading(folder: Path, smol: Path, _: list[str]) -> Rows:
    model = folder / "qwen"
    whole = harness.run([sys.executable, PEERS, "save_qwen", model]).result()["parameters"] * 4 / 2**20
    shutil.copy(smol / "tokenizer.json", model)
    run_file = standard_step.write_run_file(folder, model, steps=0, seed=0)
    run_dir = run_file.with_suffix("")
    rows = {}
    for ranks in (1, 2, 4):
        # SGD has no state, so that a trainer holds only weights and gradients.
        settings = SHARDED | {"trainer.ranks": ranks, "trainer.optimizer": "sgd"}
        harness.run([harness.built("troupe"), "launch", run_file, *harness.sets(settings)])
        loaded = states(run_dir, "trainer")
        began = min(e["time"] for e in harness.read_jsonl(run_dir / "events.jsonl") if e["event"] == "loading")
        shutil.rmtree(run_dir)
        with ThreadPoolExecutor(ranks) as pool:
            running = [pool.submit(harness.run, [sys.executable, PEERS, "load", model]) for _ in range(ranks)]
        peers = [peer.result().result() for peer in running]
        ours, theirs = max(e["peak_memory_mib"] for e in loaded), max(peer["peak_mib"] for peer in peers)
        rows[f"{ranks} ranks"] = {
            "share, MiB": whole / ranks,
            "Troupe's peak": ours,
            "from_pretrained's": theirs,
            "ratio": ours / theirs,
            "Troupe, s": max(e["time"] for e in loaded) - began,
            "from_pretrained, s": max(peer["seconds"] for peer in peers),
        }
    return rows


def checkpointing(_: Path, smol: Path, only: list[str]) -> Rows:
    ours: list[str | Path] = [harness.built("bench_activations"), smol]
    theirs: list[str | Path] = [sys.executable, PEERS, "activations", smol]
    settings = ["", "norms", "attention", "mlp", "attention mlp", "attention mlp norms", "layer"]
    commands = {setting or "none": [*ours, *setting.split()] for setting in settings}
    commands |= {"transformers": [*theirs, "off"], "transformers, checkpointed": [*theirs, "on"]}
    rows: Rows = {}
    for name, command in commands.items():
        if only and name not in ("none", *only):
            continue
        harness.say(name)
        variables = harness.fastest_pytorch() if "transformers" in name else {}
        result = harness.run(command, variables).result()
        if result["tokens"] != 4096:
            sys.exit(f"{name} ran {result['tokens']} tokens")
        row = rows[name] = {"MiB": result["extra_mib"], "seconds": result["seconds"]}
        row |= {f"{column} / none's": row[column] / rows["none"][column] for column in ("MiB", "seconds")}
    return rows


def predict(folder: Path, smol: Path, only: list[str]) -> Rows:
    run_file = standard_step.write_run_file(folder, smol, steps=3, seed=0)
    run_dir = run_file.with_suffix("")
    rows = {}
    for name, (command, changes) in RUNS.items():
        if only and name not in only:
            continue
        harness.say(name)
        settings = harness.sets({"trainer.prompts_per_step": 2, "checkpoint.keep": 1} | changes)
        if (kind := name.split(",")[0]) in ("hybrid", "experts"):
            settings += harness.sets({"model.path": standard_step.save_small(folder / kind, kind, smol)})
        said = harness.run([harness.built("troupe"), "check", run_file, *settings]).stdout
        predicted = {
            line: float(mib) for line, mib in re.findall(r"^  (\w+|troupe \w+)(?: x \d+| 0)?  +(\d+)", said, re.M)
        }
        harness.run([harness.built("troupe"), command, run_file, *settings])
        steps = [line | {"role": "trainer"} for line in harness.read_jsonl(run_dir / "metrics.jsonl")]
        events = harness.read_jsonl(run_dir / "events.jsonl") + steps
        roles = {"trainer": "trainer", "rollout": "rollout", "process": "coordinator"}
        for line, role in roles.items() if command == "launch" else [("troupe train", "coordinator")]:
            measured = max(e["peak_memory_mib"] for e in events if e["role"] == role and "peak_memory_mib" in e)
            row = {"predicted, MiB": predicted[line], "measured": measured, "ratio": predicted[line] / measured}
            if line in ("trainer", "troupe train"):
                row["seconds per step"] = steps[-1]["elapsed_seconds"] / len(steps)
            if offloaded := [e["memory_mib"] for e in states(run_dir, role) if e["event"] == "offloaded"]:
                row["offloaded"] = max(offloaded)
            rows[f"{name}: {line}"] = row
        if (gap := max(step["logprob_gap_max"] or 0 for step in steps)) > (1 if "bfloat16" in name else 1e-3):
            sys.exit(f"{name}: the trainer and the sampler disagree by {gap}")
        shutil.rmtree(run_dir)
    return rows


def context(folder: Path, smol: Path, _: list[str]) -> Rows:
    """Trains on one trajectory of 8,192 tokens. A rank's activations are its peak less that for one of 64 tokens."""
    rows: Rows = {}
    words = standard_step.make_prompts(smol, 1, 64)[0]
    for kind, interval in (("attention", 1), ("hybrid", 4)):
        model = standard_step.save_small(folder / kind, "hybrid", smol, interval)
        for ranks in (1, 2, 4):
            peaks = []
            for repeats in (1, 128):
                harness.write_jsonl(folder / "long.jsonl", [{"prompt": "Go.", "completion": words * repeats}])
                trainer = {"steps": 1, "prompts_per_step": 1, "ranks": ranks, "context_parallel": ranks}
                run = {
                    "model": {"path": str(model)},
                    "data": {"train": "long.jsonl", "max_prompt_tokens": 9000},
                    "algorithm": {"name": "sft"},
                }
                (folder / "long.json").write_text(json.dumps(run | {"trainer": trainer | {"optimizer": "sgd"}}))
                harness.run([harness.built("troupe"), "launch", folder / "long.json"])
                peaks.append(harness.read_jsonl(folder / "runs/long/metrics.jsonl")[0]["peak_memory_mib"])
                shutil.rmtree(folder / "runs")
            row = rows[f"{kind}, {ranks} ranks"] = {"activations, MiB": peaks[1] - peaks[0]}
            row["over 1 / ranks"] = row["activations, MiB"] * ranks / rows[f"{kind}, 1 ranks"]["activations, MiB"]
    return rows


PARTS = {"loading": loading, "checkpointing": checkpointing, "predict": predict, "context": context}


def measure(part: str, *only: str) -> Rows:
    smol = standard_step.fetch_model()
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        prompts = standard_step.make_prompts(smol, 12)
        harness.write_jsonl(folder / "train.jsonl", [{"prompt": prompt} for prompt in prompts])
        return PARTS[part](folder, smol, list(only))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("only", nargs="*", help="run just the rows of these names")
    arguments = parser.parse_args()
    print_rows(measure(arguments.part, *arguments.only))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times the standard GRPO step in Troupe and in TRL's GRPOTrainer, one after the other on the same two cores.

The reward is whether the text has an even length. Troupe's `trainer.micro_batch_tokens` is one group, and 768 for the
long-tailed lengths.

TRL has the fastest settings that were found: bf16 and checkpointing off, OpenBLAS, tcmalloc and huge pages, a static KV
cache and micro-batches of 8. Long prompts and the hybrid get micro-batches of 2, since larger ones are no faster and
take more memory. Long-tailed lengths get micro-batches of 1 and continuous batching, which is slower on the others.

The hybrid has attention in every fourth layer, and delta layers with heads of 128 in the others. HYBRID_SHAPE and
EXPERTS_SHAPE in memory_peers.py have the sizes of both small models.
"""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import harness
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
PROMPTS_PER_STEP = 4


@dataclass(frozen=True)
class Workload:
    """Describes one step's work. The defaults are the standard step."""

    prompts: int = PROMPTS_PER_STEP
    group_size: int = 8
    prompt_tokens: int = 96
    # The samples take these lengths in turn. They repeat within a step, or with it.
    lengths: tuple[int, ...] = (64,)
    # These replace keys of config.json. If there are any, the weights are random.
    overrides: dict[str, int] = field(default_factory=dict)
    # With "hybrid" or "experts", the model is a small one of that kind with random weights.
    small: str = ""
    dtype: str = "float32"
    # These are further keys of Troupe's run file.
    settings: dict[str, Any] = field(default_factory=dict)
    # These options go to trl_peer.py.
    trl_options: tuple[str, ...] = ()

    def groups(self) -> list[list[int]]:
        """Returns the lengths of each group's samples."""
        lengths = self.lengths * (self.prompts * self.group_size // len(self.lengths))
        return [list(lengths[first : first + self.group_size]) for first in range(0, len(lengths), self.group_size)]


STANDARD = Workload()
ON_POLICY = {"sync.max_staleness": 0}

# This matches a text of even length. It ends in a lookahead, because PCRE2 and Python share no anchor for the very end.
EVEN_LENGTH = r"(?s)\A(?:..)*(?!.)"

# Even a fair coin, the best that a reward of 0 or 1 can be, gives one group in 128 equal rewards. That spoils about
# one run of 6 steps in six, so a spoilt run is thrown away and another seed is tried.
SEEDS = 4


def fetch_model(model: str = MODEL) -> Path:
    """Returns the model's folder. It reads the files once, so that neither contestant waits for the disk."""
    paths = [Path(hf_hub_download(model, name)) for name in MODEL_FILES]
    for path in paths:
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
    return paths[0].parent


def save_small(folder: Path, kind: str, tokenizer_from: Path, attention_interval: int = 4) -> Path:
    """Writes a small model of that kind with that model's tokenizer."""
    peers = Path(__file__).with_name("memory_peers.py")
    harness.run([sys.executable, peers, "save_small", folder, kind, str(attention_interval)])
    for name in MODEL_FILES:
        if "token" in name:
            shutil.copy(tokenizer_from / name, folder)
    return folder


def make_prompts(model: Path, count: int, tokens: int = STANDARD.prompt_tokens) -> list[str]:
    """Returns different texts of exactly that many tokens, drawn from the words that are one token each."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    pieces = (tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size()))
    words = [piece for piece in pieces if re.fullmatch(" [a-z]{3,}", piece)]
    generator = random.Random(0)
    prompts: list[str] = []
    while len(prompts) < count:
        prompt = "".join(generator.sample(words, tokens))
        if len(tokenizer.encode(prompt).ids) == tokens and prompt not in prompts:
            prompts.append(prompt)
    return prompts


def write_run_file(folder: Path, model: Path, steps: int, seed: int, work: Workload = STANDARD) -> Path:
    """Writes the workload as a Troupe run file, which the peer reads too."""
    run: dict[str, dict[str, Any]] = {
        "model": {"path": str(model), "device": "cpu", "dtype": work.dtype},
        "data": {"train": str(folder / "train.jsonl"), "shuffle": False},
        "reward": {"type": "regex", "pattern": EVEN_LENGTH},
        "algorithm": {"name": "grpo", "group_size": work.group_size},
        "rollout": {"max_new_tokens": max(work.lengths), "temperature": 1.0, "ignore_eos": True},
        "trainer": {
            "steps": steps,
            "prompts_per_step": work.prompts,
            # A micro-batch holds one group, since its completions share their prompt.
            "micro_batch_tokens": work.prompt_tokens + max(map(sum, work.groups())),
            "optimizer": "adamw",
            "learning_rate": 1e-6,
            "weight_decay": 0,
            "max_grad_norm": 1.0,
        },
        "run": {"dir": str(folder / f"run_{seed}"), "seed": seed},
    }
    if len(work.lengths) > 1:
        run["rollout"]["lengths"] = work.lengths
    if work.overrides:
        run["model"] |= {"config_overrides": work.overrides, "random_weights": True}
    path = folder / f"run_{seed}.json"
    path.write_text(json.dumps(run, indent=2))
    return path


def check_work(name: str, metrics: list[Any], steps: int, work: Workload = STANDARD) -> None:
    """Exits unless each step had the workload's tokens, with a group's prompt counted once."""
    expected = (work.prompts * work.prompt_tokens, sum(map(sum, work.groups())))
    found = [(line["prompt_tokens"], line["completion_tokens"]) for line in metrics]
    if found != [expected] * steps:
        sys.exit(f"{name} should have run {steps} steps of {expected} prompt and completion tokens, but ran {found}")


def figures(process: harness.Finished, metrics: list[Any], first_token: float) -> dict[str, float]:
    return {
        "seconds per step": metrics[-1]["elapsed_seconds"] / len(metrics),
        "peak memory, GiB": process.peak_mib / 1024,
        "seconds to first token": first_token - process.started,
    }


def measure_troupe(folder: Path, model: Path, steps: int, work: Workload) -> dict[str, float]:
    for seed in range(SEEDS):
        run_file = write_run_file(folder, model, steps, seed, work)
        process = harness.run([harness.built("troupe"), "train", run_file, *harness.sets(work.settings)])
        run_dir = run_file.with_suffix("")
        metrics = harness.read_jsonl(run_dir / "metrics.jsonl")
        if skipped := sum(line["equal_reward_groups"] for line in metrics):
            harness.say(f"seed {seed} does not count: Troupe skipped {skipped} of its groups for their equal rewards")
            continue
        check_work("Troupe", metrics, steps, work)
        if work.settings == ON_POLICY and not all(line["replayed_share"] for line in metrics):
            sys.exit("an on-policy step has replayed nothing, so this machine has too little memory for the recording")
        events = harness.read_jsonl(run_dir / "events.jsonl")
        return figures(process, metrics, min(event["time"] for event in events if event["event"] == "first_token"))
    sys.exit(f"each of {SEEDS} runs had groups of equal reward, which would flatter Troupe. Try fewer --steps")


def measure_trl(folder: Path, model: Path, steps: int, work: Workload) -> dict[str, float]:
    peer = Path(__file__).with_name("trl_peer.py")
    run_file = write_run_file(folder, model, steps, 0, work)
    variables = harness.fastest_pytorch() | {"HF_HUB_OFFLINE": "1"}
    process = harness.run([sys.executable, peer, run_file, *work.trl_options], variables)
    result = process.result()
    # TRL trains on groups of equal reward like on any other, so they do not change its time.
    check_work("TRL", result["metrics"], steps, work)
    return figures(process, result["metrics"], result["first_token"])


def measure_pytorch(folder: Path, model: Path, steps: int, work: Workload) -> dict[str, float]:
    """It only trains, on random completions."""
    command: list[str | Path] = [
        sys.executable,
        Path(__file__).with_name("shared_prompt_peer.py"),
        write_run_file(folder, model, steps, 0, work),
    ]
    figures: dict[str, float] = harness.run(command, harness.fastest_pytorch()).result()
    return figures


CONTESTANTS = {"troupe": measure_troupe, "trl": measure_trl}


def measure(contestant: str, steps: int, work: Workload = STANDARD) -> dict[str, float]:
    harness.say(f"{contestant}: {steps} steps")
    model = fetch_model()
    prompts = make_prompts(model, steps * work.prompts, work.prompt_tokens)
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        harness.write_jsonl(folder / "train.jsonl", [{"prompt": prompt} for prompt in prompts])
        if work.small:
            model = save_small(folder / work.small, work.small, model)
        return (CONTESTANTS | {"pytorch": measure_pytorch})[contestant](folder, model, steps, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="steps per run (default: %(default)s)")
    parser.add_argument("--only", choices=CONTESTANTS, help="run just this one")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")

    names = [arguments.only] if arguments.only else CONTESTANTS
    harness.print_table({name: measure(name, arguments.steps) for name in names})


if __name__ == "__main__":
    main()

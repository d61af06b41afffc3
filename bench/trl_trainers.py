"""Runs a Troupe run file of `sft` or `distill` in TRL's trainer for it, and prints each step's metrics as JSON."""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import harness
import torch
import trl_peer
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DistillationConfig, DistillationTrainer, SFTConfig, SFTTrainer


class Steps(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.started = 0.0
        self.metrics: list[Any] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_log(self, *_: Any, logs: Any, **__: Any) -> None:
        if "loss" in logs:
            self.metrics.append(logs | {"elapsed_seconds": time.perf_counter() - self.started})
            harness.say(f"step {len(self.metrics)} at {self.metrics[-1]['elapsed_seconds']:.1f} s")


def load(path: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="sdpa")


def sft_trainer(run: Any, rows: list[Any], settings: dict[str, Any], pack: int | None) -> Any:
    config = SFTConfig(
        **settings, num_train_epochs=1, packing=pack is not None, max_length=pack, train_sampling_strategy="sequential"
    )
    trainer = SFTTrainer(load(run["model"]["path"]), config, train_dataset=Dataset.from_list(rows))
    # It makes no more updates than Troupe does.
    passes = len(trainer.train_dataset) / config.per_device_train_batch_size
    trainer.args.gradient_accumulation_steps = math.ceil(passes / run["trainer"]["steps"])
    return trainer


def distillation_trainer(run: Any, rows: list[Any], settings: dict[str, Any]) -> Any:
    model, group_size = load(run["model"]["path"]), run["algorithm"]["group_size"]
    # An id beyond the vocabulary takes the place of the end token.
    end_token = model.config.vocab_size
    config = DistillationConfig(
        **settings,
        max_steps=run["trainer"]["steps"],
        gradient_accumulation_steps=run["trainer"]["prompts_per_step"]
        * group_size
        // settings["per_device_train_batch_size"],
        max_completion_length=run["rollout"]["max_new_tokens"],
        generation_kwargs={"eos_token_id": end_token},
        cache_implementation="static",
        shuffle_dataset=False,
    )
    # It draws one sample for each row.
    dataset = Dataset.from_list([row for row in rows for _ in range(group_size)])
    trainer = DistillationTrainer(
        model=model, teacher_model=load(run["teacher"]["path"]), args=config, train_dataset=dataset
    )
    trainer.eos_token_ids = [end_token]
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--micro-batch", type=int, required=True, help="sequences per pass")
    parser.add_argument("--pack", type=int, help="packs the rows of sft into sequences of this length")
    arguments = parser.parse_args()
    run = json.loads(arguments.run_file.read_text())
    torch.set_num_threads(harness.CORES)
    rows, is_sft = harness.read_jsonl(Path(run["data"]["train"])), run["algorithm"]["name"] == "sft"
    settings = trl_peer.common_settings(run) | {"logging_strategy": "steps", "logging_steps": 1}
    settings["per_device_train_batch_size"] = arguments.micro_batch
    trainer = sft_trainer(run, rows, settings, arguments.pack) if is_sft else distillation_trainer(run, rows, settings)
    steps = Steps()
    trainer.add_callback(steps)
    trainer.train()
    if not is_sft:
        prompts, group_size = run["trainer"]["prompts_per_step"], run["algorithm"]["group_size"]
        tokens = len(AutoTokenizer.from_pretrained(run["model"]["path"]).encode(rows[0]["prompt"]))
        for line in steps.metrics:
            line["prompt_tokens"] = prompts * tokens
            line["completion_tokens"] = prompts * group_size * line["completions/mean_length"]
    print(json.dumps(steps.metrics))


if __name__ == "__main__":
    main()

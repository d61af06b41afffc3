"""Runs the workload of a Troupe run file in TRL's GRPOTrainer, at its fastest settings for a CPU.

Prints one JSON line: the Unix time of the first sampled token, and per step the metrics that Troupe logs too.
"""

import argparse
import json
import re
import time
from pathlib import Path
from typing import Any

import harness
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from transformers.generation.continuous_batching import ContinuousBatchingManager
from trl import GRPOConfig, GRPOTrainer


class Recorder(TrainerCallback):  # type: ignore[misc]
    """Scores completions, and notes the time and the work of each step."""

    def __init__(self, pattern: str, model: Any, tokenizer: Any) -> None:
        self.pattern = re.compile(pattern)
        self.tokenizer = tokenizer
        self.started = 0.0
        self.first_token = 0.0
        self.metrics: list[dict[str, float]] = []
        self.prompts: set[str] = set()
        self.completion_tokens = 0
        self.first_forward = model.register_forward_hook(self.on_first_logits)

    def on_first_logits(self, *_: Any) -> None:
        # Sampling from these logits takes a little longer still, which is left out in TRL's favour.
        self.first_token = time.time()
        self.first_forward.remove()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def reward(
        self, prompts: list[str], completions: list[str], completion_ids: list[list[int]], **_: Any
    ) -> list[float]:
        self.prompts.update(prompts)
        self.completion_tokens += sum(map(len, completion_ids))
        return [float(self.pattern.search(text) is not None) for text in completions]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        elapsed = time.perf_counter() - self.started
        prompt_tokens = sum(len(self.tokenizer.encode(prompt)) for prompt in self.prompts)
        self.metrics.append(
            {"prompt_tokens": prompt_tokens, "completion_tokens": self.completion_tokens, "elapsed_seconds": elapsed}
        )
        self.prompts, self.completion_tokens = set(), 0
        harness.say(f"step {len(self.metrics)} at {elapsed:.1f} s")


def limit_requests(lengths: list[int]) -> None:
    """Makes the samples take these lengths in turn. Continuous batching numbers the requests of a step."""
    add_request = ContinuousBatchingManager.add_request

    def add_limited(manager: Any, **arguments: Any) -> Any:
        turn = int(arguments["request_id"].removeprefix("req_"))
        return add_request(manager, **arguments | {"max_new_tokens": lengths[turn % len(lengths)]})

    ContinuousBatchingManager.add_request = add_limited


def common_settings(run: Any) -> dict[str, Any]:
    """Returns the settings that all of TRL's trainers take."""
    return {
        "output_dir": run["run"]["dir"] + "_trl",
        "seed": run["run"]["seed"],
        "learning_rate": run["trainer"]["learning_rate"],
        "lr_scheduler_type": "constant",
        "weight_decay": run["trainer"]["weight_decay"],
        "max_grad_norm": run["trainer"]["max_grad_norm"],
        "optim": "adamw_torch_fused",
        # These two are on by default, and cost time on a CPU.
        "bf16": False,
        "activation_checkpointing": False,
        "pad_to_multiple_of": None,
        "use_cpu": True,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def configure(run: Any, end_token: int | None = None, micro_batch: int = 8, cache: str = "static") -> GRPOConfig:
    trainer, group_size = run["trainer"], run["algorithm"]["group_size"]
    completions = trainer["prompts_per_step"] * group_size
    return GRPOConfig(
        **common_settings(run),
        shuffle_dataset=run["data"]["shuffle"],
        max_steps=trainer["steps"],
        num_generations=group_size,
        max_completion_length=run["rollout"]["max_new_tokens"],
        temperature=run["rollout"]["temperature"],
        generation_kwargs=None if end_token is None else {"eos_token_id": end_token},
        cache_implementation=None if cache == "paged" else cache,
        use_transformers_continuous_batching=cache == "paged",
        transformers_continuous_batching_config={"page_size": 32, "num_blocks": 256, "max_batch_tokens": 256},
        beta=0.0,
        # A generation batch within one update also spares TRL its extra forward pass for the old log-probs.
        generation_batch_size=completions,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=completions // micro_batch,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--micro-batch", type=int, default=8, help="sequences per pass (default: %(default)s)")
    # The paged one is continuous batching. TRL's default cache is slower: it copies all keys and values at each token.
    parser.add_argument("--cache", choices=("static", "paged"), default="static")
    arguments = parser.parse_args()
    run = json.loads(arguments.run_file.read_text())

    torch.set_num_threads(harness.CORES)
    tokenizer = AutoTokenizer.from_pretrained(run["model"]["path"])
    # In bfloat16 it keeps no float32 weights, which loses small updates but is its fastest.
    dtype = getattr(torch, run["model"]["dtype"])
    model = AutoModelForCausalLM.from_pretrained(run["model"]["path"], dtype=dtype, attn_implementation="sdpa")
    recorder = Recorder(run["reward"]["pattern"], model, tokenizer)
    # TRL has no setting that ignores EOS, so an id beyond the vocabulary takes its place in sampling and in masking.
    end_token = model.config.vocab_size
    if lengths := run["rollout"].get("lengths"):
        if arguments.cache != "paged":
            parser.error("rollout.lengths needs --cache=paged")
        limit_requests(lengths)
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=recorder.reward,
        train_dataset=Dataset.from_list(harness.read_jsonl(Path(run["data"]["train"]))),
        args=configure(run, end_token, arguments.micro_batch, arguments.cache),
        callbacks=[recorder],
    )
    trainer.eos_token_ids = [end_token]
    trainer.train()
    print(json.dumps({"first_token": recorder.first_token, "metrics": recorder.metrics}))


if __name__ == "__main__":
    main()

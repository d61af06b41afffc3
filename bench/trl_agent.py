"""Runs the workload of agent_step.py in TRL's GRPOTrainer, and prints the metrics of its steps as one JSON line.

TRL goes on with an episode only after a call of a tool, so each turn is read as one.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import harness
import torch
import trl.trainer.grpo_trainer as grpo
import trl_peer
from datasets import Dataset
from environment import Environment
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback


class Recorder(TrainerCallback):  # type: ignore[misc]
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.started = tokenizer, 0.0
        self.metrics: list[dict[str, float]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def count(self, prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        texts = {self.tokenizer.apply_chat_template(one, add_generation_prompt=True, tokenize=False) for one in prompts}
        prompt_tokens = sum(len(self.tokenizer.encode(text)) for text in texts)
        self.metrics.append({"prompt_tokens": prompt_tokens, "completion_tokens": sum(map(len, completion_ids))})
        harness.say(f"sampled at {time.perf_counter() - self.started:.1f} s")
        return [0.0] * len(prompts)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.metrics[-1]["elapsed_seconds"] = elapsed = time.perf_counter() - self.started
        harness.say(f"step {len(self.metrics)} at {elapsed:.1f} s")


def as_call(tokenizer: Any, ids: list[int], **_: Any) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "step", "arguments": {}}}
    return {"role": "assistant", "content": tokenizer.decode(ids), "tool_calls": [call]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--cache", choices=("static", "dynamic", "paged"), required=True)
    arguments = parser.parse_args()
    run = json.loads(arguments.run_file.read_text())
    # TRL leaves out the end token of a turn that was cut, so its environment says one more word.
    rows = [row | {"answer_words": row["answer_words"] + 1} for row in harness.read_jsonl(Path(run["data"]["train"]))]
    turns, turn_tokens = rows[0]["turns"], rows[0]["turn_tokens"]

    torch.set_num_threads(harness.CORES)
    tokenizer = AutoTokenizer.from_pretrained(run["model"]["path"])
    tokenizer.chat_template, tokenizer.response_template = run["model"]["chat_template"], {}
    grpo.parse_response = as_call
    model = AutoModelForCausalLM.from_pretrained(run["model"]["path"], dtype=torch.float32, attn_implementation="sdpa")
    end_token, recorder = model.config.vocab_size, Recorder(tokenizer)
    settings = dataclasses.replace(
        trl_peer.configure(run, end_token, arguments.micro_batch, arguments.cache),
        steps_per_generation=None,
        max_completion_length=2 * turns * turn_tokens,
        max_tool_calling_iterations=turns - 1,
        generation_kwargs={"eos_token_id": end_token, "max_new_tokens": turn_tokens},
        transformers_continuous_batching_config={"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 256},
    )
    trainer = grpo.GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=recorder.count,
        train_dataset=Dataset.from_list(rows),
        args=settings,
        callbacks=[recorder],
        environment_factory=Environment,
    )
    trainer.eos_token_ids = [end_token]
    trainer.train()
    print(json.dumps(recorder.metrics))


if __name__ == "__main__":
    main()

"""Trains in TRL's GRPOTrainer on the prompts of a Troupe run of the task pick_word, with that run's settings.

Prints one JSON line: the mean reward and the elapsed seconds of each step.
"""

import argparse
import json
import re
import time
from pathlib import Path
from statistics import mean
from typing import Any

import harness
import quickstart
import torch
import trl_peer
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--until-learnt", action="store_true", help="ends once the reward is quickstart.py's goal")
    arguments = parser.parse_args()
    folder = arguments.folder
    run = json.loads((folder / "config.json").read_text())
    samples = harness.read_jsonl(folder / "rollouts.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(run["model"]["path"])
    rows, words = [], set()
    for sample in (one for one in samples if one["sample"] == 0):
        found = re.search(
            r"Which word is [a-z ]+: (\w+), (\w+) or (\w+)\?[^<]*", tokenizer.decode(sample["prompt_ids"])
        )
        assert found
        words |= set(found.groups())
        prompt = [{"role": "user", "content": found[0]}]
        assert tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"] == sample["prompt_ids"]
        rows.append({"prompt": prompt, "answer": sample["answer"]})

    def score(text: str, answer: str) -> float:
        return float(set(re.findall("[a-z]+", text.lower())) & words == {answer})

    assert all(score(sample["text"], sample["answer"]) == sample["reward"] for sample in samples)
    steps = []

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        rewards = [score(one[0]["content"], truth) for one, truth in zip(completions, answer, strict=True)]
        steps.append({"reward_mean": mean(rewards), "elapsed_seconds": time.perf_counter() - started})
        harness.say(f"step {len(steps)}, reward {mean(rewards):.2f}")
        if arguments.until_learnt and quickstart.has_learnt(steps):
            trainer.control.should_training_stop = True
        return rewards

    run["run"]["dir"], run["data"]["shuffle"] = str(folder), False
    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(run["model"]["path"], dtype=torch.float32),
        processing_class=tokenizer,
        reward_funcs=reward,
        train_dataset=Dataset.from_list(rows),
        args=trl_peer.configure(run),
    )
    started = time.perf_counter()
    trainer.train()
    print(json.dumps(steps))


if __name__ == "__main__":
    main()

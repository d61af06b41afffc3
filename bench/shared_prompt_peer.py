"""Trains the steps of a Troupe run file in plain PyTorch, with each group's prompt computed once. Prints the best time.

The completions are random, since another peer does the sampling.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import harness
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def logprobs_of(model: Any, prompt: torch.Tensor, completions: torch.Tensor) -> torch.Tensor:
    start = model(prompt, use_cache=True, logits_to_keep=1)
    # The gradient goes back to the prompt through its keys and values.
    start.past_key_values.batch_repeat_interleave(len(completions))
    logits = model(completions[:, :-1], past_key_values=start.past_key_values, use_cache=True).logits
    first = start.logits[0, 0].log_softmax(0)[completions[:, :1]]
    later = torch.nn.functional.cross_entropy(logits.flatten(0, 1), completions[:, 1:].flatten(), reduction="none")
    return torch.cat([first, -later.view(len(completions), -1)], 1)


def main() -> None:
    run = json.loads(Path(sys.argv[1]).read_text())
    torch.set_num_threads(harness.CORES)
    tokenizer = AutoTokenizer.from_pretrained(run["model"]["path"])
    model = AutoModelForCausalLM.from_pretrained(run["model"]["path"], dtype=torch.float32, attn_implementation="sdpa")
    optimizer = torch.optim.AdamW(model.parameters(), lr=run["trainer"]["learning_rate"], fused=True)
    prompts = [
        torch.tensor([tokenizer.encode(row["prompt"])]) for row in harness.read_jsonl(Path(run["data"]["train"]))
    ]
    groups, shape = (
        run["trainer"]["prompts_per_step"],
        (run["algorithm"]["group_size"], run["rollout"]["max_new_tokens"]),
    )
    times = []
    for step in range(run["trainer"]["steps"]):
        started = time.perf_counter()
        for prompt in prompts[step * groups : (step + 1) * groups]:
            logprobs = logprobs_of(model, prompt, torch.randint(model.config.vocab_size, shape))
            (-(torch.randn(shape[0], 1) * logprobs).mean() / groups).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), run["trainer"]["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - started)
    print(json.dumps({"seconds per step": min(times)}))


if __name__ == "__main__":
    main()

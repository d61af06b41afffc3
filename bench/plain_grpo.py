"""Takes one GRPO step of a run file of gpu_step.py in plain transformers and PyTorch, and prints its times.

On a GPU it samples from a copy in bfloat16, and trains float32 weights under autocast with the fused AdamW.
"""

import copy
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import read_jsonl
from tokenizers import Tokenizer

# At 1.5B their activations and logits take about 25 GB, beside 30 GB of weights and state.
SEQUENCES_PER_PASS = 8


class Loop:
    def __init__(self, folder: Path, run: dict[str, Any]) -> None:
        self.run, self.device = run, torch.device(run["model"]["device"])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_padding(direction="left")
        config = transformers.AutoConfig.from_pretrained(folder)
        with self.device:
            self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self.sampler = copy.deepcopy(self.model).to(self.dtype).eval()
        self.sampler.generation_config.eos_token_id = None
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=run["trainer"]["learning_rate"], fused=True)

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def sample(self, prompts: list[str], tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        encoded = self.tokenizer.encode_batch([p for p in prompts for _ in range(self.run["algorithm"]["group_size"])])
        ids = torch.tensor([one.ids for one in encoded], device=self.device)
        mask = torch.tensor([one.attention_mask for one in encoded], device=self.device)
        self.sampler.load_state_dict(self.model.state_dict())
        whole = self.sampler.generate(
            ids, attention_mask=mask, do_sample=True, top_k=0, max_new_tokens=tokens, pad_token_id=0
        )
        assert whole.shape[1] == ids.shape[1] + tokens
        return whole, torch.nn.functional.pad(mask, (0, tokens), value=1)

    def train(self, ids: torch.Tensor, mask: torch.Tensor, tokens: int) -> None:
        texts = self.tokenizer.decode_batch(ids[:, -tokens:].tolist())
        rewards = torch.tensor([float(bool(re.search(self.run["reward"]["pattern"], text))) for text in texts])
        groups = rewards.to(self.device).view(-1, self.run["algorithm"]["group_size"])
        advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).view(-1, 1)
        for rows in torch.arange(len(ids), device=self.device).split(SEQUENCES_PER_PASS):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                inputs = {"input_ids": ids[rows, :-1], "attention_mask": mask[rows, :-1]}
                logits = self.model(**inputs, logits_to_keep=tokens, use_cache=False).logits
                losses = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), ids[rows, -tokens:].flatten(), reduction="none"
                )
            # On-policy the ratio is 1, so it is never clipped, and its gradient is the log-prob's.
            ((losses.view(-1, tokens) * advantages[rows]).sum() / (len(ids) * tokens)).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, prompts: list[str], tokens: int) -> dict[str, float]:
        started = self.now()
        ids, mask = self.sample(prompts, tokens)
        sampled = self.now()
        self.train(ids, mask, tokens)
        return {"sampling": sampled - started, "training": self.now() - sampled}


def main() -> None:
    run_file = Path(sys.argv[1])
    run = json.loads(run_file.read_text())
    prompts = [row["prompt"] for row in read_jsonl(run_file.with_name("train.jsonl"))]
    prompts = prompts[: run["trainer"]["prompts_per_step"]]
    loop = Loop(run_file.parent, run)
    # A short step loads the kernels and makes the optimizer's state, which the timed one is then spared.
    loop.step(prompts, 4)
    print(json.dumps(loop.step(prompts, run["rollout"]["max_new_tokens"])))


if __name__ == "__main__":
    main()

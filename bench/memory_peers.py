"""Runs one of the benchmarks' tasks in transformers, in a process of its own, and prints its figures as JSON."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

QWEN_SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
HYBRID_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}
EXPERTS_SHAPE = {key: size for key, size in HYBRID_SHAPE.items() if not key.startswith("linear_")}
EXPERTS_SHAPE |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}


def memory_mib(label: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(label))
    return int(line.split()[1]) / 1024


def save_qwen(folder: str) -> dict[str, float]:
    """Saves random weights in Qwen2.5-0.5B's shape and, like its own, in bfloat16."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**QWEN_SHAPE), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return {"parameters": model.num_parameters()}


def save_small(folder: str, kind: str, attention_interval: str) -> dict[str, float]:
    """Saves random weights in a small Qwen3.5 or, as the kind "experts", in a small Qwen3 MoE."""
    torch.manual_seed(0)
    hybrid = transformers.Qwen3_5TextConfig(**HYBRID_SHAPE, full_attention_interval=int(attention_interval))
    config = transformers.Qwen3MoeConfig(**EXPERTS_SHAPE) if kind == "experts" else hybrid
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return {"parameters": model.num_parameters()}


def load(folder: str) -> dict[str, float]:
    loader = transformers.Qwen2ForCausalLM
    before, started = memory_mib("VmRSS"), time.perf_counter()
    loader.from_pretrained(folder, dtype=torch.float32)
    return {"seconds": time.perf_counter() - started, "before_mib": before, "peak_mib": memory_mib("VmHWM")}


def activations(folder: str, checkpointing: str) -> dict[str, float]:
    """Measures the pass of activations.cpp. Like TRL, it computes logits only where they are needed."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    if checkpointing == "on":
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    ids = torch.randint(model.config.vocab_size, (8, 513))
    before, seconds = memory_mib("VmRSS"), []
    # This makes the kernel forget the peak of loading.
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(2):
        started = time.perf_counter()
        logits = model(ids[:, :-1], logits_to_keep=256, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -256:].flatten(), reduction="sum")
        del logits
        loss.backward()
        seconds.append(time.perf_counter() - started)
    return {"tokens": 8 * 512, "seconds": min(seconds), "extra_mib": memory_mib("VmHWM") - before}


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[name](*arguments)))

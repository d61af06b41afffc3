"""Runs the built command, and computes references with transformers."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

ROOT = Path(__file__).resolve().parents[2]
BACKEND = os.environ.get("TROUPE_BACKEND", "cpu")
SANITIZER = os.environ.get("TROUPE_PRESET")
TROUPE = Path(os.environ.get("TROUPE_PROGRAM", ROOT / "build" / (SANITIZER or BACKEND) / "troupe"))
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
BEGIN, END = 256, 257
REWARD_PYTHON = os.environ.get("TROUPE_REWARD_PYTHON", sys.executable)


def troupe(*args, status=0, program=None, **options):
    result = subprocess.run(
        [program or TROUPE, *map(str, args)], capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == status, result.stderr
    return result


def sets(settings):
    """The arguments that set these keys."""
    return [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def read_lines(path):
    return json_lines(path.read_text())


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def edit_json(path, remove=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(kept | changes))


def save_model(folder, family="llama", dtype=torch.float32, shard="1GB", **settings):
    """A small model with a byte tokenizer. Its output layer is wider than that, and no multiple of any tile."""
    torch.manual_seed(0)
    common = {"vocab_size": 301, "bos_token_id": BEGIN, "eos_token_id": END, "pad_token_id": END}
    if family != "gpt2":
        shape = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 6}
        shape |= {"num_key_value_heads": 2, "max_position_embeddings": 4096}
        shape |= {"head_dim": 10} if family == "qwen3" else {}
        config = transformers.AutoConfig.for_model(family, **common | shape | settings)
    else:
        config = transformers.GPT2Config(**common | {"n_embd": 48, "n_layer": 2, "n_head": 4} | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Large enough for attention to matter, and with no norm or bias left at its neutral value.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)

    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BEGIN)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def load_model(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"]
    return model.eval()


def reference_logprobs(model, row, temperature=1.0):
    prompt, completion = row["prompt_ids"], row["completion_ids"]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


@torch.no_grad()
def largest_gap(model, rows, temperature=1.0, masked=False):
    gaps = [reference_logprobs(model, row, temperature) - torch.tensor(row["logprobs"]) for row in rows]
    if masked:
        gaps = [gap * torch.tensor(row["loss_mask"]) for gap, row in zip(gaps, rows, strict=True)]
    return torch.cat(gaps).abs().max().item()


def write_run(folder, model, rows=None, **sections):
    """A run file in `folder` whose rewards differ within most groups. Its run folder is folder/run."""
    rows = rows if rows is not None else [{"prompt": f"row {i} </s>" + "ab" * i} for i in range(10)]
    write_lines(folder / "train.jsonl", rows)
    run = {
        "model": {"path": str(model)},
        "data": {"train": "train.jsonl"},
        "reward": {"type": "regex", "pattern": r"(?s)\A(..)*\z"},  # an even length
        "rollout": {"max_new_tokens": 20},
        "trainer": {"steps": 3, "learning_rate": 1e-3},
        "run": {"dir": "run"},
    }
    for name, keys in sections.items():
        run[name] = run.get(name, {}) | keys
    (folder / "run.json").write_text(json.dumps(run))
    return folder / "run.json"


def write_reward(folder, source, **keys):
    """Writes folder/reward.py, and returns the section for write_run."""
    (folder / "reward.py").write_text(textwrap.dedent(source))
    return {"type": "python", "pattern": None, "path": "reward.py", "interpreter": REWARD_PYTHON} | keys

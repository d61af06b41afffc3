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


# What the small models of some families need beside Llama's sizes.
FAMILY_SHAPES = {
    "qwen3": {"head_dim": 10},
    "qwen3_5": {
        # The norm of a head whose output is nearly 0 magnifies rounding. With the usual 1e-6, two SGD steps of
        # transformers in float32 differ from its own in float64 by 1e-3.
        "rms_norm_eps": 1e-2,
        "head_dim": 16,
        "num_hidden_layers": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 10,
    },
    "gemma3": {
        "head_dim": 10,
        "query_pre_attn_scalar": 14,
        "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 21}
SIGMOID = EXPERTS | {
    "n_routed_experts": 12,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
    "routed_scaling_factor": 1.5,
}
LATENT = {"q_lora_rank": 20, "kv_lora_rank": 14, "qk_rope_head_dim": 6, "qk_nope_head_dim": 9, "v_head_dim": 11}
FAMILY_SHAPES |= {
    "qwen3_moe": EXPERTS | {"head_dim": 10, "num_experts": 8, "norm_topk_prob": True},
    "qwen3_5_moe": FAMILY_SHAPES["qwen3_5"] | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 35},
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 37,
        "attention_multiplier": 0.2,
    },
    "glm4_moe": SIGMOID | {"head_dim": 12},
    "deepseek_v3": SIGMOID
    | LATENT
    | {"n_group": 4, "topk_group": 2, "num_attention_heads": 4, "num_key_value_heads": 4},
}
VISION_SHAPES = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 4},
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "image_size": 224},
}
VISION_SHAPES["qwen3_5_moe"] = VISION_SHAPES["qwen3_5"]


def random_model(family, settings):
    common = {"vocab_size": 301, "bos_token_id": BEGIN, "eos_token_id": END, "pad_token_id": END}
    shape = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 6}
    shape |= {"num_key_value_heads": 2, "max_position_embeddings": 4096}
    if family == "gpt2":
        shape = {"n_embd": 48, "n_layer": 2, "n_head": 4}
    text = common | shape | FAMILY_SHAPES.get(family.removesuffix("_text"), {}) | settings
    if family not in VISION_SHAPES:
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **text))
    tied = {"tie_word_embeddings": settings.get("tie_word_embeddings", family == "gemma3")}
    vision = VISION_SHAPES[family] | {"intermediate_size": 16, "patch_size": 14}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **tied)
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_model(folder, family="llama", dtype=torch.float32, shard="1GB", fused=False, **settings):
    """A small model with a byte tokenizer. Its output layer is wider than that, and no multiple of any tile."""
    torch.manual_seed(0)
    model = random_model(family, settings)
    with torch.no_grad():
        # Large enough for attention to matter, and with no norm or bias left at its neutral value.
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
            if name.endswith("A_log"):
                # Half of the heads remember across several chunks.
                parameter[::2] = -5
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard, save_original_format=not fused)

    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BEGIN)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def save_classifier(folder, family="llama", **settings):
    """save_model's, with a random head of one label."""
    save_model(folder, family, **settings)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    torch.nn.init.normal_(model.score.weight, std=0.1)
    model.save_pretrained(folder)
    return folder


def load_model(folder, kind=transformers.AutoModelForCausalLM):
    model, info = kind.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"]
    return model.eval()


def load_classifier(folder):
    return load_model(folder, transformers.AutoModelForSequenceClassification)


def reference_logprobs(model, row, temperature=1.0):
    prompt, completion = row["prompt_ids"], row["completion_ids"]
    logits = model(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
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

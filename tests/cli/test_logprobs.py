"""Ids and log-probs against transformers, through the trainer's path (logprobs) and the sampler's (generate)."""

import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import BEGIN, END, edit_json, json_lines, largest_gap, load_model, save_model, troupe, write_lines

ROWS = [
    {"prompt": "The capital of France is", "completion": " Paris, on the Seine. It has 2,102,650 people 🙂"},
    {"prompt": "x", "completion": "y"},
    {"prompt": "a prompt of several chunks, " * 20, "completion": "and its end"},
    {"prompt": "def add(a, b):\n", "completion": "    return a + b\n\n\nprint(add(1, 2))  # 日本語"},
    {"prompt": "nothing follows", "completion": ""},
]
CHAT = {"prompt": [{"role": "user", "content": "What is 12 * 7?"}], "completion": "12 * 7 = 84."}


def check_model(folder, tmp_path, rows, temperature=1.0):
    data = write_lines(tmp_path / "rows.jsonl", rows)
    options = ["--model", folder, "--data", data, "--temperature", temperature]
    scored = json_lines(troupe("logprobs", *options).stdout)
    sampled = json_lines(troupe("generate", *options, "--samples", 2, "--max-new-tokens", 20, "--json").stdout)
    assert (len(scored), len(sampled)) == (len(rows), 2 * len(rows))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for row, got in zip(rows, scored, strict=True):
        if isinstance(row["prompt"], str):
            assert got["prompt_ids"] == tokenizer(row["prompt"]).input_ids
        else:
            assert (
                got["prompt_ids"] == tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids
            )
        assert got["completion_ids"] == tokenizer(row["completion"], add_special_tokens=False).input_ids
    model = load_model(folder)
    gaps = largest_gap(model, scored, temperature), largest_gap(model, sampled, temperature)
    print(f"largest gaps: trainer {gaps[0]:.1e}, sampler {gaps[1]:.1e}")
    assert max(gaps) < 1e-4
    return sampled


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [
        ({"tie_word_embeddings": True}, 0.6),
        ({"tie_word_embeddings": False, "dtype": torch.bfloat16, "shard": "40KB"}, 1.3),
        ({"attention_bias": True, "mlp_bias": True, "head_dim": 20, "dtype": torch.float16}, 1),
        ({"family": "gpt2"}, 0.6),
        ({"family": "gpt2", "activation_function": "gelu", "n_inner": 70, "tie_word_embeddings": False}, 1),
    ],
    ids=str,
)
def test_tiny_models(tmp_path, settings, temperature):
    check_model(save_model(tmp_path / "model", **settings), tmp_path, [*ROWS, CHAT], temperature)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models(tmp_path, hub_model, name):
    check_model(hub_model(name), tmp_path, [*ROWS, CHAT] if "Instruct" in name else ROWS)


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "original_max_position_embeddings": 512,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_at_position_2000(tmp_path, scaling, old_spelling):
    folder = save_model(tmp_path / "model", head_dim=32, rope_parameters=scaling | {"rope_theta": 50000.0})
    if old_spelling:
        old = {"rope_theta": 50000.0, "rope_scaling": scaling, "torch_dtype": "float32"}
        edit_json(folder / "config.json", remove=["rope_parameters", "dtype"], **old)
    prompt = "".join(random.Random(0).choices("abcdefgh ", k=2000))
    check_model(folder, tmp_path, [{"prompt": prompt, "completion": "the end"}])


def test_a_stray_file_and_a_spare_head_are_ignored(tmp_path, tiny):
    data = write_lines(tmp_path / "rows.jsonl", ROWS)
    expected = troupe("logprobs", "--model", tiny, "--data", data).stdout
    tensors = load_file(tiny / "model.safetensors")
    sharded = save_model(tmp_path / "sharded", tie_word_embeddings=True, shard="100KB")
    save_file({name: torch.zeros_like(tensor) for name, tensor in tensors.items()}, sharded / "adapter.safetensors")
    spare = shutil.copytree(tiny, tmp_path / "spare")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, spare / "model.safetensors")
    for folder in (sharded, spare):
        assert troupe("logprobs", "--model", folder, "--data", data).stdout == expected


def test_generation_config_gives_end_ids_and_nothing_else(tmp_path, tiny):
    def sample(folder):
        return json_lines(troupe("generate", "--model", folder, "--prompt", "a", "--samples", 40, "--json").stdout)

    plain = sample(tiny)
    assert any(token >= 258 for row in plain for token in row["completion_ids"]), "no spare id was drawn"
    folder = shutil.copytree(tiny, tmp_path / "model")
    second_end = plain[0]["completion_ids"][3]
    edit_json(folder / "generation_config.json", eos_token_id=[END, second_end], repetition_penalty=2.0, top_k=1)
    changed = sample(folder)
    for before, after in zip(plain, changed, strict=True):
        ids = after["completion_ids"]
        assert ids == before["completion_ids"][: len(ids)]
        assert (after["stop"] == "eos") == (ids[-1] in (END, second_end))
    assert {row["completion_ids"][-1] for row in changed} >= {END, second_end}


def test_one_begin_token(tiny):
    for prompt in (["--prompt", "a"], ["--prompt", "<s>a"], ["--chat", "--prompt", "a"]):
        (row,) = json_lines(troupe("generate", "--model", tiny, *prompt, "--max-new-tokens", 1, "--json").stdout)
        assert row["prompt_ids"].count(BEGIN) == 1


def test_generated_text_cannot_act_on_a_terminal(tiny):
    text = troupe("generate", "--model", tiny, "--prompt", "[a,b]", "--samples", 20, "--temperature", 5).stdout
    assert text.count("--- row 0,") == 20
    assert not any(ord(c) < 32 or 127 <= ord(c) < 160 for c in text.replace("\n", ""))

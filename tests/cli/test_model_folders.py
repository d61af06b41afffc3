"""A model's folder means what it means to transformers, and final/ is the model that was trained."""

import json
import shutil

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support import (
    edit_json,
    json_lines,
    largest_gap,
    load_model,
    read_lines,
    save_model,
    sets,
    troupe,
    write_lines,
    write_run,
)

ONE_STEP = {"steps": 1, "prompts_per_step": 2}


def scored(folder, model, prompt="some text " * 9, **options):
    data = write_lines(folder / "pairs.jsonl", [{"prompt": prompt, "completion": "and more"}])
    result = troupe("logprobs", "--model", model, "--data", data, **options)
    return json_lines(result.stdout) or result.stderr


@pytest.mark.parametrize("lora", [0, 4])
def test_final_has_the_trained_weights_whatever_the_samplers_have(tmp_path, tiny, lora):
    sections = {"trainer": ONE_STEP | {"learning_rate": 1e-6}, "rollout": {"dtype": "bfloat16"}, "lora": {"rank": lora}}
    run = write_run(tmp_path, tiny, **sections)
    troupe("train", run)
    saved = tmp_path / "run/checkpoints/step_1"
    trained = (
        PeftModel.from_pretrained(load_model(tiny), saved / "adapter").merge_and_unload()
        if lora
        else load_model(saved / "model")
    )
    final, original = (load_model(folder).state_dict() for folder in (tmp_path / "run/final", tiny))
    torch.testing.assert_close(final, trained.state_dict(), rtol=0, atol=6e-8 if lora else 0)
    assert not all(torch.equal(final[name], original[name]) for name in final)

    troupe("train", run, "--set", "checkpoint.final_dtype=bfloat16")
    assert {tensor.dtype for tensor in load_file(tmp_path / "run/final/model.safetensors").values()} == {torch.bfloat16}


def test_an_overridden_end_token_reaches_generation_config(tmp_path, tiny):
    troupe("train", write_run(tmp_path, tiny, trainer=ONE_STEP), *sets({"model.config_overrides": {"eos_token_id": 7}}))
    assert set(transformers.GenerationConfig.from_pretrained(tmp_path / "run/final").eos_token_id) == {7, 257}


def test_tokens_that_only_tokenizer_config_declares_have_their_ids(tmp_path):
    model = save_model(tmp_path / "model")
    flags = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False}
    declared = {"259": {"content": "</think>", "special": False}, "258": {"content": "<think>", "special": False}}
    declared = {number: token | flags for number, token in declared.items()}
    edit_json(model / "tokenizer_config.json", added_tokens_decoder=declared, additional_special_tokens=["<x>"])
    text = "a<think>b</think><x>"
    wanted = transformers.AutoTokenizer.from_pretrained(model)(text).input_ids
    assert scored(tmp_path, model, text)[0]["prompt_ids"] == wanted
    assert wanted[-2:] == [259, 260]
    troupe("launch", write_run(tmp_path, model, [{"prompt": text}], trainer=ONE_STEP))
    assert read_lines(tmp_path / "run/rollouts.jsonl")[0]["prompt_ids"] == wanted


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_model_with_another_output_layer_is_untied(tmp_path, differs):
    model = save_model(tmp_path / "model", tie_word_embeddings=True)
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (-1 if differs else 1)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    troupe("launch", write_run(tmp_path, model, trainer=ONE_STEP))
    assert largest_gap(load_model(model), read_lines(tmp_path / "run/rollouts.jsonl")) < 1e-4
    assert json.loads((tmp_path / "run/final/config.json").read_text())["tie_word_embeddings"] != differs


def test_one_file_wins_over_a_stale_index(tmp_path):
    model = save_model(tmp_path / "model", shard="50KB")
    shutil.copy(save_model(tmp_path / "newer", initializer_range=0.3) / "model.safetensors", model)
    assert largest_gap(load_model(model), scored(tmp_path, model)) < 1e-4


def test_an_empty_rope_scaling_keeps_the_theta(tmp_path):
    model = save_model(tmp_path / "model", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    edit_json(model / "config.json", rope_scaling={})
    assert largest_gap(load_model(model), scored(tmp_path, model)) < 1e-4


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "is_causal", False),
        ("config.json", "transformers_weights", "other.safetensors"),
        ("tokenizer_config.json", "split_special_tokens", True),
        ("tokenizer_config.json", "add_prefix_space", True),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused_by_name(tmp_path, file, key, value):
    model = save_model(tmp_path / "model")
    edit_json(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    edit_json(model / file, **{key: value})
    assert key in scored(tmp_path, model, status=2)


def save_adapter(folder, base, **settings):
    config = LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings)
    model = get_peft_model(load_model(base), config)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("beside_the_weights", [False, True])
def test_an_adapter_of_peft_is_applied(tmp_path, tiny, beside_the_weights):
    folder = shutil.copytree(tiny, tmp_path / "adapter") if beside_the_weights else tmp_path / "adapter"
    adapted = save_adapter(folder, tiny, use_rslora=beside_the_weights)
    rows = scored(tmp_path, folder)
    assert largest_gap(adapted, rows) < 1e-4 < largest_gap(load_model(tiny), rows)
    troupe("train", write_run(tmp_path, folder, trainer=ONE_STEP))
    assert largest_gap(adapted, read_lines(tmp_path / "run/rollouts.jsonl")) < 1e-4


def test_an_exported_adapter_generates_and_is_evaluated(tmp_path, tiny):
    run = write_run(tmp_path, tiny, lora={"rank": 4}, data={"validation": "train.jsonl"})
    troupe("train", run)
    troupe("export", tmp_path / "run", "--adapter", "--out", tmp_path / "adapter")
    rows = json_lines(troupe("generate", "--model", tmp_path / "adapter", "--prompt", "a", "--json").stdout)
    assert largest_gap(load_model(tmp_path / "run/final"), rows) < 1e-4 < largest_gap(load_model(tiny), rows)
    figures = [json.loads(troupe("eval", run, "--model", tmp_path / name).stdout) for name in ("adapter", "run/final")]
    assert figures[0]["reward_mean"] == figures[1]["reward_mean"]


@pytest.mark.parametrize("base", ["overridden", "adapted"])
def test_an_exported_adapter_is_the_trained_model_whatever_its_base(tmp_path, tiny, base):
    save_adapter(tmp_path / "adapted", tiny)
    model = {"chat_template": "{{ messages[0].content }}!"}
    model |= {"config_overrides": {"rope_theta": 50}} if base == "overridden" else {"path": str(tmp_path / "adapted")}
    troupe("train", write_run(tmp_path, tiny, lora={"rank": 4}), *sets({f"model.{key}": model[key] for key in model}))
    troupe("export", tmp_path / "run", "--adapter", "--out", tmp_path / "out")
    shutil.rmtree(tmp_path / "run/checkpoints")
    rows = json_lines(troupe("generate", "--model", tmp_path / "out", "--chat", "--prompt", "a", "--json").stdout)
    assert len(rows[0]["prompt_ids"]) == 2
    for reference in (load_model(tmp_path / "run/final"), AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")):
        assert largest_gap(reference.eval(), rows) < 1e-4


@pytest.mark.parametrize(
    ("settings", "named"), [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["norm"]}, "norm.weight")]
)
def test_an_adapter_that_is_no_plain_lora_is_refused_by_name(tmp_path, tiny, settings, named):
    save_adapter(tmp_path / "adapter", tiny, **settings)
    assert named in scored(tmp_path, tmp_path / "adapter", status=2)

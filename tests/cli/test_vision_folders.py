"""Folders that hold more than the language model: it is trained, and all else reaches the exports unchanged."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from jobs import ENDLESS, Job
from reference import GENTLE, check_change_in_weights, flat
from safetensors.torch import load_file, save_file
from support import edit_json, json_lines, largest_gap, load_model, read_lines, save_model, sets, troupe, write_run

SGD = GENTLE | {"optimizer": "sgd", "max_grad_norm": 0, "steps": 2}
PROCESSOR = '{"size": 28}'


def as_on_the_hub(folder, family, **settings):
    """Such a folder has 16-bit weights beside some in float32, a head for drafts, and a processor's settings."""
    save_model(folder, family, **settings)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor if "A_log" in name else tensor.bfloat16() for name, tensor in tensors.items()}
    tensors |= {"mtp.fc.weight": torch.randn(3, 5).bfloat16(), "mtp.counts": torch.arange(3)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return folder


def load_whole(folder):
    return load_model(folder, transformers.AutoModelForImageTextToText)


def check_carried(original, export):
    before, after = (load_file(folder / "model.safetensors") for folder in (original, export))
    assert before.keys() == after.keys()
    carried = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert len(carried) > 10
    assert all(before[name].dtype == after[name].dtype and before[name].equal(after[name]) for name in carried)
    assert (export / "preprocessor_config.json").read_text() == PROCESSOR
    load_whole(export)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("tied", [True, False])
def test_the_language_model_is_trained_and_the_rest_is_carried(tmp_path, family, tied):
    model = as_on_the_hub(tmp_path / "model", family, tie_word_embeddings=tied)
    run = write_run(tmp_path, model, trainer=SGD, sync={"max_staleness": 0})
    troupe("launch", run, "--set", "trainer.steps=1")
    troupe("train", run)
    troupe("export", tmp_path / "run", "--out", tmp_path / "export")
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)
    for export in (tmp_path / "run/final", tmp_path / "export"):
        check_carried(model, export)
    assert load_model(tmp_path / "run/final").config.get_text_config().dtype == torch.float32


def test_carried_tensors_are_saved_after_their_file_is_gone(tmp_path):
    model = as_on_the_hub(tmp_path / "model", "qwen3_5")
    kept = shutil.copytree(model, tmp_path / "kept")
    with Job("train", write_run(tmp_path, model, trainer=ENDLESS)) as job:
        job.wait_for(lambda: job.steps() >= 2)
        (model / "model.safetensors").write_bytes(b"")
        job.process.terminate()
        job.wait()
    troupe("export", tmp_path / "run", "--out", tmp_path / "export")
    check_carried(kept, tmp_path / "export")


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_adapter_loads_in_peft_and_merges_into_the_whole_folder(tmp_path, family):
    model = as_on_the_hub(tmp_path / "model", family)
    troupe("train", write_run(tmp_path, model, trainer=SGD, lora={"rank": 2}))
    troupe("export", tmp_path / "run", "--adapter", "--out", tmp_path / "adapter")
    check_carried(model, tmp_path / "run/final")
    merged = flat(peft.PeftModel.from_pretrained(load_whole(model), tmp_path / "adapter").merge_and_unload())
    torch.testing.assert_close(flat(load_whole(tmp_path / "run/final")), merged, rtol=0, atol=1e-6)
    stored = load_file(next((tmp_path / "run/checkpoints").glob("*/base/model.safetensors")))
    assert all(tensor.dtype == torch.bfloat16 for tensor in stored.values() if tensor.dim() > 1)
    assert not merged.equal(flat(load_whole(model)))


def test_an_adapter_of_the_language_model_alone_fits_the_whole_folder(tmp_path):
    model = as_on_the_hub(tmp_path / "model", "qwen3_5")
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(load_model(model), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    rows = json_lines(troupe("generate", "--model", tmp_path / "adapter", "--prompt", "abc", "--json").stdout)
    assert largest_gap(adapted, rows) < 1e-4


def test_overrides_and_end_tokens_are_those_of_the_language_model(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    model = save_model(tmp_path / "model", "qwen3_5", rope_parameters=rope, eos_token_id=5)
    (model / "generation_config.json").unlink()
    scaling = {"rope_type": "linear", "factor": 4.0}
    expected = save_model(tmp_path / "expected", "qwen3_5", rope_parameters=rope | scaling)
    run = write_run(tmp_path, model, trainer={"steps": 1, "learning_rate": 0})
    troupe("train", run, *sets({"model.config_overrides": {"text_config": {"rope_scaling": scaling}}}))
    for folder in (expected, tmp_path / "run/final"):
        assert largest_gap(load_model(folder), read_lines(tmp_path / "run/rollouts.jsonl")) < 1e-4
    assert load_model(tmp_path / "run/final").config.rope_parameters["mrope_section"] == [2, 1, 1]
    assert 5 in json.loads((tmp_path / "run/final/generation_config.json").read_text())["eos_token_id"]


def test_the_whole_model_can_tie_what_its_language_model_does_not(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_5", tie_word_embeddings=True)
    text = json.loads((model / "config.json").read_text())["text_config"]
    edit_json(model / "config.json", text_config=text | {"tie_word_embeddings": False})
    rows = json_lines(troupe("generate", "--model", model, "--prompt", "abc", "--json").stdout)
    assert largest_gap(load_whole(model), rows) < 1e-4


def test_decay_rates_stay_in_float32_in_a_16_bit_run(tmp_path):
    model = as_on_the_hub(tmp_path / "model", "qwen3_5")
    sections = {"trainer": SGD | {"ranks": 2, "shard": "full"}, "lora": {"rank": 2}, "rollout": {"workers": 3}}
    troupe("launch", write_run(tmp_path, model, sync={"max_staleness": 0}, **sections), "--set", "model.dtype=bfloat16")
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "run/final"))
    rates = [name for name in before if "A_log" in name]
    assert rates and all(before[name].equal(after[name]) for name in rates)
    assert max(line["logprob_gap_mean"] for line in read_lines(tmp_path / "run/metrics.jsonl")) < 0.05

"""A sampler's weights in 16 and 8 bits, against transformers with weights that are rounded alike."""

import pytest
import torch
from support import json_lines, largest_gap, load_model, read_lines, save_model, troupe, write_run


@torch.no_grad()
def in_int8(model):
    """Each 64 inputs of an output are whole steps of their largest / 127. The embeddings must be tied."""
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        for block in matrix.split(64, dim=1):
            largest = block.abs().amax(1, keepdim=True).clamp(min=1e-30)
            block.copy_((block * torch.full_like(largest, 127).div(largest)).round() * (largest / 127))
    return model


def generate(model, *options):
    words = ("--prompt", "row 1", "--samples", 6, "--max-new-tokens", 20, "--json", *options)
    return json_lines(troupe("generate", "--model", model, *words).stdout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_files_in_16_bits_sample_exactly_as_their_float32_copy(tmp_path, dtype):
    narrow, wide = save_model(tmp_path / "narrow", dtype=dtype), save_model(tmp_path / "wide")
    load_model(narrow).save_pretrained(wide)
    assert (wide / "model.safetensors").stat().st_size > 1.5 * (narrow / "model.safetensors").stat().st_size
    assert generate(narrow) == generate(wide)


def test_generate_in_int8_gives_the_log_probs_of_the_rounded_model(tmp_path):
    model = save_model(tmp_path / "model", tie_word_embeddings=True)
    rows = generate(model, "--quantization", "int8")
    assert largest_gap(in_int8(load_model(model)), rows) < 1e-4 < largest_gap(load_model(model), rows)


@pytest.mark.parametrize(
    "sections",
    [{"rollout": {"workers": 3}}, {"rollout": {"dtype": "float16"}, "cluster": {"colocate": True}}],
    ids=["relayed", "offloaded"],
)
def test_each_version_is_sampled_in_int8(tmp_path, sections):
    model = save_model(tmp_path / "model", tie_word_embeddings=True)
    sections = sections | {"rollout": sections["rollout"] | {"quantization": "int8"}, "sync": {"max_staleness": 0}}
    run = write_run(tmp_path, model, checkpoint={"every_steps": 1, "keep": 3}, **sections)
    troupe("launch", run)
    trained = load_model(tmp_path / "run/checkpoints/step_2/model")
    travelled = trained.to(getattr(torch, sections["rollout"].get("dtype", "float32"))).float()
    # The cast has rounded the frequencies too, which are no weights.
    travelled.model.rotary_emb = load_model(model).model.rotary_emb
    rows = [row for row in read_lines(tmp_path / "run/rollouts.jsonl") if row["step"] == 3]
    assert largest_gap(in_int8(travelled), rows) < 1e-4


def test_adapters_learn_beside_frozen_weights_in_int8(tmp_path):
    model = save_model(tmp_path / "model", tie_word_embeddings=True)
    sections = {"lora": {"rank": 4}, "trainer": {"steps": 6, "learning_rate": 0.03}, "sync": {"max_staleness": 0}}
    troupe("train", write_run(tmp_path, model, rollout={"quantization": "int8"}, **sections))
    rows = [row for row in read_lines(tmp_path / "run/rollouts.jsonl") if row["step"] == 6]
    gap = read_lines(tmp_path / "run/metrics.jsonl")[-1]["logprob_gap_max"]
    assert 1e-4 < gap < largest_gap(load_model(model), rows) / 5


def test_samples_take_the_lengths_in_turn(tmp_path, tiny):
    rollout = {"lengths": [1, 7, 30, 4, 2], "ignore_eos": True}
    troupe("train", write_run(tmp_path, tiny, rollout=rollout, algorithm={"group_size": 3}))
    for row in read_lines(tmp_path / "run/rollouts.jsonl"):
        assert len(row["completion_ids"]) == [1, 7, 20, 4, 2][(3 * row["row"] + row["sample"]) % 5]
    refused = troupe("check", write_run(tmp_path, tiny, rollout={"lengths": [3, 0]}), status=2)
    assert "a list of whole numbers from 1" in refused.stderr

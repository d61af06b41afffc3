"""Adapters against PEFT: their steps, what travels, and what is exported."""

import json
import shutil

import peft
import pytest
import torch
from jobs import events_of
from reference import GENTLE, flat, redo
from safetensors.torch import load_file, save_file
from support import json_lines, largest_gap, load_model, read_lines, save_model, sets, troupe, write_lines, write_run

SGD = {"optimizer": "sgd", "learning_rate": 0.3, "max_grad_norm": 0, "micro_batch_tokens": 150}
SPLIT = {"ranks": 4, "tensor_parallel": 2, "shard": "full", "activation_checkpointing": ["layer"]}


def with_adapter(model, folder):
    return peft.PeftModel.from_pretrained(load_model(model), folder, is_trainable=True).eval()


@pytest.mark.parametrize(
    ("family", "targets", "layout", "colocate"),
    [
        ("llama", [], {}, False),
        ("qwen3", ["k_proj", "up_proj", "o_proj"], SPLIT, True),
        ("gpt2", [], SPLIT | {"shard": "optimizer"}, False),
        ("qwen3_5_text", [], SPLIT | GENTLE, False),
        ("granitemoe", ["experts"], {"ranks": 2, "expert_parallel": 2}, False),
        ("qwen3_moe", ["q_proj"], {"ranks": 2, "expert_parallel": 2}, False),
        ("deepseek_v3", [], SPLIT | GENTLE | {"expert_parallel": 2}, False),
    ],
)
def test_adapters_take_the_steps_that_peft_takes(tmp_path, family, targets, layout, colocate):
    model = save_model(tmp_path / "model", family)
    if family == "gpt2":
        tensors = load_file(model / "model.safetensors")
        save_file({k.removeprefix("transformer."): v for k, v in tensors.items()}, model / "model.safetensors")
    sections = {
        "lora": {"rank": 3, "alpha": 5, "targets": targets},
        "algorithm": {"kl_coef": 0.2},
        "trainer": SGD | layout | {"steps": 4},
        "rollout": {"workers": 3},
        "sync": {"max_staleness": 0},
        "cluster": {"colocate": colocate},
    }
    run, folder = write_run(tmp_path, model, **sections), tmp_path / "run"
    troupe("train", run, *sets({"trainer.steps": 0, "run.dir": str(tmp_path / "untrained")}))
    troupe("export", tmp_path / "untrained", "--adapter", "--out", tmp_path / "initial")
    troupe("launch", run)
    troupe("export", folder, "--adapter", "--out", tmp_path / "adapter")
    troupe("export", folder, "--out", tmp_path / "merged")

    expected, got = with_adapter(model, tmp_path / "initial"), with_adapter(model, tmp_path / "adapter")
    before = flat(expected)
    redo(expected, folder, load_model(model))
    assert (flat(got) - flat(expected)).norm() / (flat(expected) - before).norm() < 1e-4
    adapters = sum(p.numel() for p in got.parameters() if p.requires_grad)
    merged = flat(got.merge_and_unload())
    for exported in (tmp_path / "merged", folder / "final"):
        torch.testing.assert_close(flat(load_model(exported)), merged, rtol=0, atol=1e-6)

    first = [row for row in read_lines(folder / "rollouts.jsonl") if row["step"] == 1][:4]
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "ab", "completion": row["text"] + "c"} for row in first])
    scored = json_lines(troupe("logprobs", "--model", tmp_path / "adapter", "--data", data).stdout)
    assert largest_gap(got, scored) < 1e-4

    metrics = read_lines(folder / "metrics.jsonl")
    assert all(line["logprob_gap_max"] < 1e-4 for line in metrics)
    assert metrics[0]["kl"] < 1e-12 < metrics[-1]["kl"]
    synced = [event["bytes"] for event in events_of(folder, "pulled", role="rollout") if event["version"] > 0]
    assert set(synced) == {4 * adapters}
    # The model is there once, although it is the reference too.
    loaded = sum(event["bytes"] for event in events_of(folder, "pulled", role="trainer"))
    assert layout or loaded == 4 * len(before)


def test_adapters_resume_without_the_model_and_keep_it_once(tmp_path, tiny):
    model = shutil.copytree(tiny, tmp_path / "model")
    trainer = {"steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-4}
    sections = {"lora": {"rank": 4}, "sync": {"max_staleness": 0}, "checkpoint": {"every_steps": 1}}
    run = write_run(tmp_path, model, trainer=trainer, **sections)
    troupe("train", run, "--set", f"run.dir={tmp_path / 'whole'}")
    troupe("train", run, "--set", "trainer.steps=2")
    shutil.rmtree(model)
    for change in ("lora.rank=0", "lora.rank=2"):
        assert "cannot change" in troupe("train", run, "--set", change, "--allow-changes", status=2).stderr
    troupe("launch", run, *sets({f"trainer.{key}": value for key, value in SPLIT.items()}))

    got, expected = (load_file(tmp_path / name / "final/model.safetensors") for name in ("run", "whole"))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5)
    bases = list(tmp_path.glob("run/checkpoints/*/base/model.safetensors"))
    assert (len(bases), len({path.stat().st_ino for path in bases})) == (2, 1)
    settings = json.loads((tmp_path / "run/checkpoints/step_4/adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(model)


def test_a_run_without_adapters_has_none_to_export(tmp_path, tiny):
    troupe("train", write_run(tmp_path, tiny, trainer={"steps": 0}))
    assert "no adapter" in troupe("export", tmp_path / "run", "--adapter", "--out", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()

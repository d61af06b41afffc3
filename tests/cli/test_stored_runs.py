"""The runs of tests/fixtures, which every release must open whole."""

import json
import shutil

import pytest
import torch
from jobs import events_of
from peft import PeftModel
from safetensors.torch import load_file
from support import REWARD_PYTHON, ROOT, largest_gap, load_model, read_lines, sets, troupe

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("run-format-*")))
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "run")


def train(folder, steps):
    """Each stored run has reached step 3, and has its rows beside it."""
    settings = {"trainer.steps": steps, "checkpoint.keep": 9}
    if any(folder.glob("*.py")):
        settings["reward.interpreter"] = REWARD_PYTHON
    settings |= {f"data.{name}": str(folder / "rows.jsonl") for name in ("train", "validation")}
    troupe("train", folder / "config.json", *sets(settings))
    assert not events_of(folder, "damaged")


def model_of(checkpoint, weights=None):
    """As the sampler has it: with the checkpoint's own weights, or with those of the file `weights`."""
    if (checkpoint / "adapter").exists():
        model = PeftModel.from_pretrained(load_model(checkpoint / "base"), checkpoint / "adapter")
    else:
        model = load_model(checkpoint / "model")
    for name, tensor in (load_file(weights) if weights else {}).items():
        stored_as = name.replace(".weight", ".default.weight") if "lora_" in name else name
        model.get_parameter(stored_as).data.copy_(tensor)
    return model.eval()


def test_the_next_steps_are_sampled_by_the_stored_versions(folder):
    checkpoint = folder / "checkpoints/step_3"
    exact = json.loads((folder / "config.json").read_text())["rollout"]["dtype"] == "float32"
    models = {3: model_of(checkpoint)} | {
        version: model_of(checkpoint, checkpoint / f"versions/{version}.safetensors") for version in (1, 2)
    }
    train(folder, 6)
    for version, model in models.items():
        rows = [row for row in read_lines(folder / "rollouts.jsonl") if row["step"] == version + 3]
        assert largest_gap(model, rows) < (1e-4 if exact else 0.02)


def check_moments(before, after):
    for name in [name for name in before if name.startswith("exp_avg/")]:
        gradient = (after[name] - 0.9 * before[name]) / 0.1
        squares = name.replace("exp_avg", "exp_avg_sq")
        torch.testing.assert_close(after[squares], 0.999 * before[squares] + 0.001 * gradient**2, rtol=1e-3, atol=1e-12)
    assert any(moment.any() for moment in before.values())


def test_each_optimizer_goes_on_from_the_stored_moments(folder):
    train(folder, 4)
    for file in ["optimizer.safetensors"] + ["critic/optimizer.safetensors"] * any(folder.glob("*/step_3/critic")):
        check_moments(*(load_file(folder / f"checkpoints/step_{step}" / file) for step in (3, 4)))
    assert json.loads((folder / "checkpoints/step_4/state.json").read_text())["updates"] == 4


def test_the_epoch_is_finished_with_each_row_once(folder):
    rows = len(read_lines(folder / "rows.jsonl"))
    train(folder, rows)
    assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == list(range(1, rows + 1))
    groups = [line for line in read_lines(folder / "rollouts.jsonl") if line["sample"] == 0]
    if (folder / "dropped.jsonl").exists():
        groups += read_lines(folder / "dropped.jsonl")
    assert sorted(group["row"] for group in groups if group["epoch"] == 0) == list(range(rows))
    assert len({line["checksum"] for line in read_lines(folder / "validation.jsonl")}) == 1


def test_it_is_exported_and_reported(folder):
    troupe("export", folder, "--out", folder / "out")
    tokens = torch.arange(12)[None]
    exported, stored = load_model(folder / "out"), model_of(folder / "checkpoints/step_3")
    torch.testing.assert_close(exported(tokens).logits, stored(tokens).logits)
    troupe("report", folder)
    assert "step 3, " in (folder / "report.html").read_text()

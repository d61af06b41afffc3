"""On-policy in one process, the trainer takes its forward pass's products from the sampler. The step stays the same."""

import re

import peft
import pytest
from reference import GENTLE, SGD, check_change, check_change_in_weights, flat, redo
from support import load_model, read_lines, save_model, sets, troupe, write_run

# They begin alike for more than a page, so a prompt has rows that the sampler computed for another.
ROWS = [{"prompt": "You are a careful helper. " + "ab" * i + f" row {i}"} for i in range(9)]
ON_POLICY = {"sync": {"max_staleness": 0}, "algorithm": {"group_size": 4, "entropy_coef": 0.01}}


def replayed_shares(tmp_path, model, command="train", **sections):
    sections = {"trainer": SGD | GENTLE | {"steps": 4}} | ON_POLICY | sections
    troupe(command, write_run(tmp_path, model, ROWS, **sections))
    first, second, *later = (line["replayed_share"] for line in read_lines(tmp_path / "run/metrics.jsonl"))
    # The first micro-batch after the first update is computed in full, as a check on the sampler.
    assert second < 1
    return [first, *later]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "qwen3_5_text", "qwen3_moe", "deepseek_v3"])
def test_steps_on_the_samplers_products_match_transformers(tmp_path, family):
    model = save_model(tmp_path / "model", family)
    assert replayed_shares(tmp_path, model) == [1, 1, 1]
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)


def test_what_the_budget_leaves_out_is_computed(tmp_path):
    model = save_model(tmp_path / "model")
    said = troupe("check", write_run(tmp_path, model, ROWS, **ON_POLICY)).stdout
    whole = float(re.search(r"with (\d+) of recorded products", said)[1])
    shares = replayed_shares(tmp_path, model, rollout={"record_mib": whole / 4})
    assert min(shares) > 0 and max(shares) < 0.9
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)


def test_a_resumed_run_with_validation_replays(tmp_path):
    model = save_model(tmp_path / "model")
    sections = {"data": {"validation": "train.jsonl"}, "validation": {"every_steps": 1}}
    replayed_shares(tmp_path, model, **sections)
    troupe("train", tmp_path / "run.json", *sets({"trainer.steps": 7}))
    assert max(line["replayed_share"] for line in read_lines(tmp_path / "run/metrics.jsonl")[4:]) > 0
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)


def test_several_samplers_serve_sharded_trainers_that_recompute_their_layers(tmp_path):
    model = save_model(tmp_path / "model", "qwen3")
    trainer = SGD | GENTLE | {"steps": 4, "ranks": 2, "shard": "full", "activation_checkpointing": ["layer"]}
    assert replayed_shares(tmp_path, model, trainer=trainer, rollout={"workers": 3}) == [1, 1, 1]
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)


def test_the_reference_under_adapters_takes_none_of_the_policys_products(tmp_path):
    model = save_model(tmp_path / "model")
    sections = {"lora": {"rank": 3}, "algorithm": {"kl_coef": 0.2}, "trainer": SGD | {"steps": 4}}
    assert replayed_shares(tmp_path, model, **sections) == [1, 1, 1]
    troupe("train", tmp_path / "run.json", *sets({"trainer.steps": 0, "run.dir": str(tmp_path / "untrained")}))
    for run in ("untrained", "run"):
        troupe("export", tmp_path / run, "--adapter", "--out", tmp_path / f"{run}-adapter")
    start, got = (
        peft.PeftModel.from_pretrained(load_model(model), tmp_path / f"{run}-adapter", is_trainable=True).eval()
        for run in ("untrained", "run")
    )
    before = flat(start)
    redo(start, tmp_path / "run", load_model(model))
    check_change(before, start, got)


@pytest.mark.parametrize(
    ("command", "sections"),
    [
        ("train", {"rollout": {"record_mib": 0}}),
        ("train", {"sync": {"max_staleness": 2}}),
        ("train", {"rollout": {"dtype": "bfloat16"}}),
        ("train", {"rollout": {"quantization": "int8"}}),
        ("train", {"run": {"deterministic": True}}),
        ("launch", {}),
    ],
)
def test_nothing_is_replayed_where_the_products_could_differ(tmp_path, tiny, command, sections):
    assert replayed_shares(tmp_path, tiny, command, **sections) == [0, 0, 0]

"""What `troupe check` makes of Qwen3-30B-A3B, from its published shape and without its weights."""

import json
import re
import shutil

import pytest
from support import ROOT, sets, troupe, write_lines

SHAPE = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
SHAPE |= {"moe_intermediate_size": 768, "max_position_embeddings": 40960, "norm_topk_prob": True}


@pytest.fixture
def check(tmp_path, tiny):
    """Checks an example, with stand-ins for its tokenizer and its data."""
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "config.json").write_text(json.dumps(SHAPE))
    rows = write_lines(tmp_path / "rows.jsonl", [{"question": f"{i:60}", "answer": "#### 1"} for i in range(300)])
    stand_ins = {
        "model.path": str(model),
        "model.random_weights": True,
        "data.train": str(rows),
        "data.validation": str(rows),
        "run.dir": str(tmp_path / "run"),
    }
    hosts = {8: [], 32: [f"127.0.0.{number}" for number in range(2, 6)]}

    def run(gpus, *more):
        settings = sets(stand_ins | {"cluster.hosts": hosts[gpus]})
        return troupe("check", ROOT / f"examples/qwen3-30b-{gpus}.json", "--device-gib", 80, *settings, *more).stdout

    return run


@pytest.mark.parametrize("gpus", [8, 32])
def test_the_examples_fit(check, gpus):
    said = check(gpus)
    print(said)
    assert "30532M parameters" in said and "It fits in 90% of a device of 80.0 GiB" in said


@pytest.mark.parametrize(
    ("gpus", "plain"), [(8, {"rollout.workers": 4, "trainer.ranks": 8}), (32, {"rollout.workers": 8})]
)
def test_a_layout_is_found_for_a_run_that_names_none(check, gpus, plain):
    none = {
        "trainer.expert_parallel": 1,
        "trainer.shard": "none",
        "rollout.tensor_parallel": 1,
        "rollout.update_in_place": "auto",
    }
    arguments = [gpus, *sets(plain | none)]
    said = check(*arguments)
    print(said)
    found = [word for setting in re.findall(r"--set '(.*?)'", said) for word in ("--set", setting)]
    said = check(*arguments, *found)
    assert found and "It fits" in said
    counts = {role: int(count) for role, count in re.findall(r"(\w+) x (\d+)", said)}
    sampling = counts["rollout"] + counts.get("rollout_follower", 0)
    assert (max(counts["trainer"], sampling) if gpus == 8 else counts["trainer"] + sampling) <= gpus

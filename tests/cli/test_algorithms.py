"""Each preset and part: its updates redone in transformers, and what it learns."""

import json

import pytest
from reference import check_change_in_weights
from support import ROOT, read_lines, sets, troupe, write_run

PRESETS = ["grpo", "dr_grpo", "dapo", "rloo", "reinforce++", "gspo", "cispo"]
CLIPPED = [{"name": name, "decoupled": False} for name in ("grpo", "dapo", "gspo", "cispo")]
PARTS = [
    {"name": "rloo", "kl_coef": 0.2},
    {"name": "reinforce++", "kl_coef": 0.2, "kl_estimator": "k3"},
    {"advantage": "group_mean_batch_std", "kl_coef": 0.5, "kl_estimator": "k2", "entropy_coef": 0.05},
    {"decoupled": True, "importance_cap": 1.1, "importance_mask": "token", "mask_low": 0.8},
    {"importance_weight": "sequence", "importance_mask": "sequence_mean", "mask_low": 0.6, "overlong_tokens": 10},
]


@pytest.mark.parametrize("algorithm", [{"name": name} for name in PRESETS] + CLIPPED + PARTS, ids=json.dumps)
def test_steps_on_stale_samples_match_the_formulas(tmp_path, tiny, algorithm):
    rate = 0.03 if algorithm.get("name") == "rloo" else 0.3
    trainer = {"steps": 3, "prompts_per_step": 2, "optimizer": "sgd", "learning_rate": rate, "max_grad_norm": 0}
    trainer |= {"ranks": 2, "micro_batch_tokens": 100}
    sync = {"max_staleness": 2, "every_steps": 3}
    troupe("train", write_run(tmp_path, tiny, algorithm=algorithm, trainer=trainer, sync=sync))
    if "importance_mask" in algorithm:
        assert 0 < read_lines(tmp_path / "run/metrics.jsonl")[-1]["left_out_fraction"] < 1
    check_change_in_weights(tiny, tmp_path / "run")


@pytest.mark.parametrize("name", PRESETS[1:])
def test_each_preset_learns_the_offline_task(tmp_path, name):
    settings = {"run.dir": str(tmp_path), "algorithm.name": name, "run.deterministic": True, "trainer.steps": 60}
    troupe("train", ROOT / "examples/offline.json", *sets(settings))
    before, *_, after = (line["reward_mean"] for line in read_lines(tmp_path / "validation.jsonl"))
    assert before < 0.3 and after > 0.8


@pytest.mark.parametrize("staleness", [0, 1])
def test_dynamic_sampling_trains_or_drops_each_prompt_once_across_resumes(tmp_path, tiny, staleness):
    sections = {"algorithm": {"dynamic_sampling": True, "group_size": 2}, "sync": {"max_staleness": staleness}}
    run = write_run(tmp_path, tiny, run={"deterministic": True}, **sections)
    for steps in (2, 3):
        troupe("train", run, *sets({"trainer.steps": steps}))
    whole = {"trainer.steps": None, "trainer.epochs": 6}
    troupe("train", run, *sets(whole))
    trained = [row for row in read_lines(tmp_path / "run/rollouts.jsonl") if row["sample"] == 0]
    dropped = read_lines(tmp_path / "run/dropped.jsonl")
    assert sorted((row["epoch"], row["row"]) for row in trained + dropped) == [divmod(i, 10) for i in range(60)]
    assert sum(line["filtered_groups"] for line in read_lines(tmp_path / "run/metrics.jsonl")) == len(dropped) > 10
    assert all(row["advantage"] != 0 for row in trained if row["epoch"] < 4)

    troupe("launch", run, *sets(whole | {"run.dir": str(tmp_path / "unbroken"), "rollout.workers": 2}))
    weights = [(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("run", "unbroken")]
    assert weights[0] == weights[1]


def test_a_run_whose_groups_are_all_filtered_stops_with_that_reason(tmp_path, tiny):
    run = write_run(tmp_path, tiny, algorithm={"name": "dapo", "max_filtered": 12}, reward={"pattern": "^"})
    assert (
        "step 1 has filtered out 12 groups because their rewards were all equal"
        in troupe("train", run, status=1).stderr
    )


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": "dapo", "group_size": 1}, "Raise algorithm.group_size"),
        ({"decoupled": False, "importance_weight": "token"}, "the ratio is the importance weight already"),
        ({"overlong_tokens": 21}, "cannot be more"),
        ({"ratio_cap": 0.5}, "must be above 1"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(tmp_path, tiny, algorithm, message):
    assert message in troupe("check", write_run(tmp_path, tiny, algorithm=algorithm), status=2).stderr


def is_decoupled(folder):
    return json.loads((folder / "run/config.json").read_text())["algorithm"]["decoupled"]


def test_a_run_resumes_with_the_objective_that_it_began_with(tmp_path, tiny):
    """With `decoupled` false, the folder is as the default of an earlier release left it."""
    run = write_run(tmp_path, tiny)
    troupe("train", run, *sets({"algorithm.decoupled": False, "trainer.steps": 1}))
    troupe("train", run)
    assert not is_decoupled(tmp_path)
    troupe("train", run, *sets({"run.dir": str(tmp_path / "new/run"), "trainer.steps": 1}))
    assert is_decoupled(tmp_path / "new")


def test_a_clip_that_cannot_act_gets_a_warning(tmp_path, tiny):
    run = write_run(tmp_path, tiny, algorithm={"clip_high": 0.2})
    assert "effect" not in troupe("check", run).stdout
    assert "have no effect" in troupe("check", run, "--set", "algorithm.decoupled=true").stdout
    assert "next to no effect" in troupe("check", run, "--set", "sync.max_staleness=0").stdout


def test_much_clipping_gets_a_warning(tmp_path, tiny):
    run = write_run(tmp_path, tiny, algorithm={"name": "gspo", "decoupled": False}, sync={"every_steps": 3})
    assert "of the tokens are clipped" in troupe("train", run).stderr

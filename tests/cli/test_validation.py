"""Held-out passes in mid-run, the best checkpoint, and troupe eval."""

import json
import os

import pytest
from support import read_lines, sets, troupe, write_lines, write_reward, write_run


def run_with_held_out(folder, model, **sections):
    rows = [{"prompt": f"held {i}", "data_source": "ab"[i % 2]} for i in range(6)]
    write_lines(folder / "held.jsonl", rows)
    validation = {"every_steps": 2, "samples": 5, "temperature": 1}
    settings = {"data": {"validation": "held.jsonl"}, "validation": validation, "checkpoint": {"keep": 1}}
    return write_run(folder, model, trainer={"steps": 9, "learning_rate": 0.01}, **settings | sections)


@pytest.mark.parametrize(
    ("command", "every", "versions"), [("train", 1, [0, 2, 4, 6, 8, 9]), ("launch", 3, [0, 3, 6, 9])]
)
def test_each_pass_scores_one_whole_version_and_the_best_is_kept(tmp_path, tiny, command, every, versions):
    run = run_with_held_out(tmp_path, tiny, sync={"every_steps": every}, rollout={"workers": 2})
    troupe(command, run)
    lines = read_lines(tmp_path / "run/validation.jsonl")
    assert [line["step"] for line in lines] == versions
    best = max(lines[1:], key=lambda line: line["reward_mean"])
    assert {path.name for path in (tmp_path / "run/checkpoints").iterdir()} == {f"step_{best['step']}", "step_9"}

    troupe("export", tmp_path / "run", "--best", "--out", tmp_path / "best")
    for line, arguments in [(best, ["--model", tmp_path / "best"]), (lines[0], [])]:
        figures = json.loads(troupe("eval", run, *arguments).stdout)
        assert all(figures[key] == line[key] for key in ("reward_mean", "prompts", "pass_at", "by_source"))
    assert read_lines(tmp_path / "run/validation.jsonl") == lines
    assert list(best["pass_at"]) == ["1", "2", "4", "5"]
    assert best["pass_at"]["1"] == pytest.approx(best["reward_mean"])
    assert sum(best["by_source"][name]["reward_mean"] for name in "ab") / 2 == pytest.approx(best["reward_mean"])


def test_validation_changes_no_bit_of_a_deterministic_run(tmp_path, tiny):
    run = run_with_held_out(tmp_path, tiny, run={"deterministic": True})
    troupe("train", run, *sets({"validation.every_steps": 1}))
    troupe("train", run, *sets({"validation.every_steps": 0, "run.dir": str(tmp_path / "other")}))
    assert len(read_lines(tmp_path / "run/validation.jsonl")) == 10
    assert len({(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("run", "other")}) == 1


def test_a_figure_of_the_reward_can_decide_what_passes(tmp_path, tiny):
    source = "def compute_score(solution_str): return {'score': -1, 'acc': len(solution_str) % 2}"
    run = run_with_held_out(tmp_path, tiny, reward=write_reward(tmp_path, source))
    figures = json.loads(troupe("eval", run, "--set", "validation.pass_figure=acc").stdout)
    assert 0 < figures["pass_at"]["1"] == pytest.approx(figures["reward/acc"])
    assert 'have no sample with the figure "ac"' in troupe("train", run, "--set", "validation.pass_figure=ac").stderr


def test_eval_needs_held_out_prompts_and_writes_nothing(tmp_path, tiny):
    assert "Set data.validation" in troupe("eval", write_run(tmp_path, tiny), status=2).stderr
    assert json.loads(troupe("eval", run_with_held_out(tmp_path, tiny)).stdout)["samples"] == 30
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("key", "narrow", "wide"), [("top_k", 1, 0), ("top_p", 1e-6, 1), ("min_p", 1, 0)])
def test_held_out_prompts_take_the_rollouts_cuts_or_their_own(tmp_path, tiny, key, narrow, wide):
    run = run_with_held_out(tmp_path, tiny, rollout={key: narrow})
    for name, own, distinct in (("same", {}, 6), ("own", {f"validation.{key}": wide}, 30)):
        troupe("eval", run, "--out", tmp_path / name, *sets(own))
        samples = {(row["row"], tuple(row["completion_ids"])) for row in read_lines(tmp_path / name)}
        assert len(samples) == distinct
    assert "names a folder" in troupe("eval", run, "--out", f"{tmp_path}/new/", status=2).stderr


def test_samples_that_cannot_be_written_at_the_end_are_kept(tmp_path, tiny):
    source = f"def compute_score(solution_str): return open({str(tmp_path / 'out')!r}, 'w').write('mine')"
    run = run_with_held_out(tmp_path, tiny, reward=write_reward(tmp_path, source))
    result = troupe("eval", run, "--out", tmp_path / "out", status=1, env=os.environ | {"TMPDIR": str(tmp_path)})
    (kept,) = tmp_path.glob("troupe-eval-*/rollouts.jsonl")
    assert f"The samples are in {kept}" in result.stderr and (tmp_path / "out").read_text() == "mine"
    assert len(read_lines(kept)) == json.loads(result.stdout)["samples"] == 30

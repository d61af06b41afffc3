"""What a user has put into or done to a run folder is never lost or mistaken."""

import os
import shutil
import subprocess
import time

import pytest
from support import TROUPE, edit_json, read_lines, troupe, write_lines, write_run


@pytest.fixture
def run(tmp_path, tiny):
    write_lines(tmp_path / "held_out.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    file = write_run(tmp_path, tiny, data={"validation": "held_out.jsonl"}, checkpoint={"every_steps": 2})
    troupe("train", file)
    return file


def test_files_in_final_survive_another_run(run):
    final = run.parent / "run/final"
    (final / "README.md").write_text("a model card")
    edit_json(final / "generation_config.json", top_k=7)
    weights = (final / "model.safetensors").read_bytes()
    troupe("train", run)
    assert "top_k" in (final / "generation_config.json").read_text()
    troupe("train", run, "--set", "trainer.steps=4")
    assert (final / "README.md").read_text() == "a model card"
    assert (final / "model.safetensors").read_bytes() != weights


def test_a_trained_model_without_checkpoints_is_not_trained_over(run):
    shutil.rmtree(run.parent / "run/checkpoints")
    assert "no checkpoint to go on from" in troupe("train", run, status=2).stderr


@pytest.mark.parametrize("name", ["config.json", "events.jsonl"])
def test_what_a_later_release_wrote_is_left_as_it_is(run, name):
    folder = run.parent / "run"
    write_lines(folder / name, [{"format_version": 2}])
    before = {path: path.read_bytes() for path in folder.glob("*.json*")}
    assert "Upgrade Troupe" in troupe("train", run, "--set", "trainer.steps=4", status=2).stderr
    assert before == {path: path.read_bytes() for path in folder.glob("*.json*")}


def test_a_copied_folder_runs_from_its_own_config_and_is_checked(run):
    copy = shutil.copytree(run.parent / "run", run.parent / "copy")
    moved = (run.parent / "train.jsonl").rename(run.parent / "moved.jsonl")
    troupe("train", copy / "config.json", "--set", "trainer.steps=4", "--set", f"data.train={moved}")
    assert [len(read_lines(folder / "metrics.jsonl")) for folder in (run.parent / "run", copy)] == [3, 4]
    edit_json(copy / "config.json", algorithm={"group_size": 2})
    assert "algorithm.group_size: 8 -> 2" in troupe("train", copy / "config.json", status=2).stderr


def test_other_held_out_prompts_are_scored_and_not_compared_with_the_old(run):
    assert " before, " in troupe("train", run).stdout
    write_lines(run.parent / "held_out.jsonl", [{"prompt": "c"}] * 5)
    result = troupe("train", run).stdout
    assert "reward on 5 held-out prompts" in result and "before" not in result


def test_export_fills_the_folder_behind_a_link(run):
    (run.parent / "disk").mkdir()
    (run.parent / "link").symlink_to("disk")
    troupe("export", run.parent / "run", "--out", run.parent / "link", "--step", 2)
    expected = (run.parent / "run/checkpoints/step_2/model/model.safetensors").read_bytes()
    assert (run.parent / "disk/model.safetensors").read_bytes() == expected


def test_weights_that_overflow_are_not_saved(run):
    settings = ["trainer.steps=6", "trainer.learning_rate=1e9", "trainer.weight_decay=1e9", "checkpoint.every_steps=0"]
    overrides = [part for setting in settings for part in ("--set", setting)]
    assert "learning rate" in troupe("train", run, *overrides, "--allow-changes", status=1).stderr
    assert sorted(os.listdir(run.parent / "run/checkpoints")) == ["step_2", "step_3"]


def test_a_run_outlives_the_reader_of_its_progress(tmp_path, tiny):
    file, metrics = write_run(tmp_path, tiny, trainer={"steps": 100000}), tmp_path / "run/metrics.jsonl"
    with subprocess.Popen([TROUPE, "train", file], stderr=subprocess.PIPE) as job:
        job.stderr.close()
        while job.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 2):
            time.sleep(0.002)
        job.terminate()
    assert job.returncode == 143
    assert (tmp_path / f"run/checkpoints/step_{len(read_lines(metrics))}").exists()


def test_a_reward_that_never_differs_gets_a_warning(tmp_path, tiny):
    assert "nothing to learn from" in troupe("train", write_run(tmp_path, tiny, reward={"pattern": "zzzzz"})).stderr


def test_ucx_settings_that_cannot_work_are_refused_first(tmp_path, tiny):
    result = troupe("train", write_run(tmp_path, tiny), status=2, env=os.environ | {"UCX_TLS": "nope"})
    assert "nope" in result.stderr and result.stdout == ""
    assert not (tmp_path / "run").exists()

"""However a run ends, the same command goes on and loses nothing."""

import json
import os
import random
import resource
import shutil
import signal
import time

import pytest
from jobs import ENDLESS, Job, check_each_prompt_once, events_of
from support import read_lines, save_model, sets, troupe, write_run


@pytest.mark.parametrize("command", ["train", "launch"])
def test_after_three_kills_each_prompt_is_trained_once_per_epoch(tmp_path, tiny, command):
    checkpoint = {"every_steps": 3, "keep": 1}
    run = write_run(tmp_path, tiny, trainer=ENDLESS, rollout={"workers": 2}, checkpoint=checkpoint)
    dice = random.Random(0)
    for _ in range(3):
        with Job(command, run) as job:
            saved = job.saved_step()
            job.wait_for(lambda saved=saved: job.saved_step() > saved)
            time.sleep(dice.uniform(0, 0.2))
    epochs = job.steps() * 4 // 10 + 2
    troupe(command, run, *sets({"trainer.steps": None, "trainer.epochs": epochs}))
    assert check_each_prompt_once(job.folder) == 10 * epochs
    state = json.loads((job.folder / f"checkpoints/step_{job.saved_step()}/state.json").read_text())
    assert state["ledger"] == {"epoch": epochs, "done": 0, "owed": 10, "dropped": {"too_long": 0, "equal_rewards": 0}}


@pytest.mark.parametrize("command", ["train", "launch"])
def test_usr1_saves_first(tmp_path, tiny, command):
    with Job(command, write_run(tmp_path, tiny, trainer=ENDLESS)) as job:
        job.train(2)
        job.process.send_signal(signal.SIGUSR1)
        assert job.wait() == 128 + signal.SIGUSR1
    assert job.saved_step() == job.steps()


def test_max_minutes_saves_first_and_counts_anew_in_each_command(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS, run={"max_minutes": 0.05})
    saved = [0]
    for _ in range(2):
        with Job("train", run) as job:
            assert job.wait() == 0
        assert job.saved_step() == job.steps() > saved[-1]
        saved.append(job.saved_step())
    assert "run.max_minutes is up" in job.log.read_text()
    assert not (job.folder / "final").exists()


def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_used(tmp_path, tiny):
    run = write_run(tmp_path, tiny, checkpoint={"every_steps": 2}, run={"deterministic": True})
    troupe("train", run)
    newest = tmp_path / "run/checkpoints/step_3"
    sound = (newest / "optimizer.safetensors").read_bytes()
    (newest / "optimizer.safetensors").write_bytes(sound[:-9] + bytes([sound[-9] ^ 1]) + sound[-8:])
    named = f"{newest} is damaged: optimizer.safetensors does not match its checksum"
    assert named in troupe("check", run).stdout
    assert named in troupe("export", tmp_path / "run", "--step", 3, "--out", tmp_path / "out", status=2).stderr
    assert named in troupe("export", tmp_path / "run", "--out", tmp_path / "out").stderr
    assert json.loads((tmp_path / "out/troupe_state.json").read_text())["step"] == 2

    message = troupe("train", run).stderr
    assert named in message and "resuming after step 2" in message
    assert events_of(tmp_path / "run", "damaged", version=3)
    assert (newest / "optimizer.safetensors").read_bytes() == sound
    assert sorted(os.listdir(newest.parent)) == ["damaged_step_3", "step_2", "step_3"]

    for step in (2, 3):
        (newest.parent / f"step_{step}/state.json").unlink()
    assert "No checkpoint is left" in troupe("train", run, status=2).stderr
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 3


@pytest.mark.parametrize("command", ["train", "launch"])
def test_a_full_disk_loses_nothing_that_is_saved(tmp_path, tiny, command):
    run = write_run(tmp_path, tiny, checkpoint={"every_steps": 2, "keep": 1}, run={"log_groups_per_step": 0})
    troupe("train", run)
    # The weights fit, and the moments do not.
    room = (tmp_path / "run/checkpoints/step_3/optimizer.safetensors").stat().st_size - 1

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    options = {"preexec_fn": fill_the_disk, "restore_signals": False, "env": os.environ | {"UCX_TLS": "tcp"}}
    assert "cannot write" in troupe(command, run, "--set", "trainer.steps=6", status=1, **options).stderr
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_3"]
    assert "resuming after step 3" in troupe(command, run, "--set", "trainer.steps=6").stderr


def test_two_jobs_cannot_share_a_folder(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS)
    with Job("launch", run) as job:
        job.train(1)
        assert "another run is using" in troupe("train", run, status=2).stderr
        job.train(1)


def test_a_template_sees_the_day_that_the_run_began(tmp_path):
    model = save_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%Y %m %d') }}")
    run = write_run(tmp_path, model, data={"chat": True}, trainer={"steps": 1})
    # These zones are 26 hours apart.
    west, east = (os.environ | {"TZ": zone} for zone in ("WEST+12", "EAST-14"))
    troupe("train", run, env=west)
    troupe("train", run, "--set", "trainer.steps=2", env=east)
    troupe("train", run, "--set", f"run.dir={tmp_path / 'later'}", env=east)
    resumed, later = (
        {line["prompt"] for line in read_lines(tmp_path / name / "rollouts.jsonl") if "prompt" in line}
        for name in ("run", "later")
    )
    assert len(resumed) == 1 and resumed != later


def test_a_changed_model_or_data_file_is_noticed(tmp_path):
    model = save_model(tmp_path / "model")
    run = write_run(tmp_path, model)
    troupe("train", run)
    weights, rows = (model / "model.safetensors").read_bytes(), (tmp_path / "train.jsonl").read_text()
    (model / "model.safetensors").write_bytes(weights[:-2] + bytes([weights[-2] ^ 1]) + weights[-1:])
    assert "model.path: model.safetensors has changed" in troupe("train", run, status=2).stderr
    troupe("train", run, "--set", "trainer.steps=4", "--allow-changes")
    troupe("train", run, "--set", "trainer.steps=5")
    shutil.rmtree(model)
    troupe("train", run, "--set", "trainer.steps=6")
    (tmp_path / "train.jsonl").write_text(rows.replace("row 7", "row seven"))
    assert "the rows differ" in troupe("train", run, "--set", "trainer.steps=7", status=2).stderr


def test_a_model_whose_commit_has_changed_in_the_cache_is_noticed(tmp_path, tiny):
    cache, first, second = tmp_path / "hub/models--org--tiny", "a" * 40, "b" * 40
    for commit in (first, second):
        shutil.copytree(tiny, cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(first)
    run, offline = (
        write_run(tmp_path, "org/tiny"),
        os.environ | {"HF_HUB_CACHE": str(cache.parent), "HF_HUB_OFFLINE": "1"},
    )
    troupe("train", run, env=offline)
    assert json.loads((tmp_path / "run/final/troupe_state.json").read_text())["model_commit"] == first
    (cache / "refs/main").write_text(second)
    assert f"commit {first} -> {second}" in troupe("train", run, env=offline, status=2).stderr
    troupe("train", run, *sets({"model.revision": first, "trainer.steps": 4}), env=offline)

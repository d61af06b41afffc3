"""What people and outside services do to a running job, none of which may cost it finished work."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from jobs import ENDLESS, Job, check_each_prompt_once, events_of, frozen, wait_until, whole_lines
from safetensors.torch import load_file
from support import TROUPE, read_lines, sets, troupe, write_lines, write_reward, write_run


def flip_last_bit(path):
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-2, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def stop(job):
    job.process.terminate()
    assert job.wait() == 128 + signal.SIGTERM
    assert job.saved_step() == job.steps()
    return job.folder / f"checkpoints/step_{job.steps()}"


@pytest.mark.parametrize(
    ("command", "sections"),
    [
        ("train", {"lora": {"rank": 2}}),
        (
            "launch",
            {"algorithm": {"kl_coef": 0.1}, "trainer": ENDLESS | {"ranks": 4, "tensor_parallel": 2, "shard": "full"}},
        ),
        (
            "train",
            {"lora": {"rank": 2}, "trainer": ENDLESS | {"ranks": 2, "shard": "optimizer", "offload": ["parameters"]}},
        ),
    ],
)
def test_saving_needs_neither_the_model_nor_an_earlier_checkpoint(tmp_path, tiny, command, sections):
    model = shutil.copytree(tiny, tmp_path / "model")
    run = write_run(tmp_path, model, **{"trainer": ENDLESS, "checkpoint": {"every_steps": 2, "keep": 1000}} | sections)
    with Job(command, run) as job:
        job.wait_for(lambda: job.events("first_token") and job.steps() > 0)
        flip_last_bit(model / "model.safetensors")
        model.rename(tmp_path / "renamed")
        job.wait_for(lambda: job.saved_step() >= 4)
        with frozen(job.process.pid):
            newest = job.folder / f"checkpoints/step_{job.saved_step()}"
            for name in ("tokenizer.json", "model.safetensors"):
                flip_last_bit(newest / "base" / name)
        job.train(6)
        with frozen(job.process.pid):
            (job.folder / f"checkpoints/step_{job.saved_step()}").rename(tmp_path / "kept")
        job.train(3)
        last = stop(job)
    troupe("export", job.folder, "--step", 2, "--out", tmp_path / "early")
    assert (last / "base/tokenizer.json").read_bytes() == (tiny / "tokenizer.json").read_bytes()
    base, original = load_file(last / "base/model.safetensors"), load_file(tiny / "model.safetensors")
    assert base.keys() == original.keys() and all(base[name].equal(original[name]) for name in base)


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda base: flip_last_bit(base / "model.safetensors")])
def test_a_resume_writes_a_lost_base_anew_and_mends_the_final_model(tmp_path, tiny, harm):
    run = write_run(tmp_path, tiny, lora={"rank": 2}, checkpoint={"keep": 1})
    troupe("train", run)
    final = tmp_path / "run/final"
    sound = {name: (final / name).read_bytes() for name in ("model.safetensors", "config.json")}
    harm(tmp_path / "run/checkpoints/step_3/base")
    flip_last_bit(final / "model.safetensors")
    (final / "config.json").write_text("edited")
    assert "damaged" not in troupe("train", run).stderr
    assert sound == {name: (final / name).read_bytes() for name in sound}
    assert (final / "config.json.changed").read_text() == "edited"


# While the file "down" is there, the judge fails in the way that the file names.
JUDGE = """
    import asyncio, pathlib
    down = pathlib.Path(__file__).with_name("down")

    async def judge(solution_str, data_source):
        if data_source == "own":
            return 1
        try:
            way = down.read_text()
        except FileNotFoundError:
            return len(solution_str)
        if way == "raises":
            raise ConnectionError("the judge is down")
        await asyncio.sleep(600 if way == "silent" else 0)
"""


@pytest.mark.parametrize("way", ["none", "silent", "raises"])
def test_an_outage_of_the_reward_costs_neither_steps_nor_prompts(tmp_path, tiny, way):
    reward = write_reward(tmp_path, JUDGE, function="judge", timeout_seconds=0.5, retries=3, concurrency=256)
    rows = [{"prompt": f"row {i}", "data_source": "judged" if i % 2 else "own"} for i in range(10)]
    run = write_run(tmp_path, tiny, rows, reward=reward, trainer=ENDLESS, checkpoint={"every_steps": 0})
    with Job("train", run) as job:
        job.train(3)
        (tmp_path / "down").write_text(way)
        time.sleep(1.2)
        (tmp_path / "down").unlink()
        job.train(6)
        (tmp_path / "down").write_text(way)
        assert job.wait() == 1
    said = job.log.read_text()
    assert "reward 0 failed" in said and '"judge"' in said.rpartition("troupe: ")[2]
    assert job.saved_step() == job.steps() >= 9
    check_each_prompt_once(job.folder)
    scored = {(line["epoch"], line["row"]): False for line in whole_lines(job.folder / "rollouts.jsonl")}
    for line in whole_lines(job.folder / "rollouts.jsonl"):
        scored[line["epoch"], line["row"]] |= line["reward"] is not None
    assert all(scored.values())


@pytest.mark.parametrize("declined", [1, 12])
def test_rows_that_the_reward_declines_at_the_start_are_no_outage(tmp_path, tiny, declined):
    reward = write_reward(tmp_path, "def compute_score(solution_str, known): return 1 if known else None", retries=0)
    rows = [{"prompt": f"row {i}", "known": i >= declined} for i in range(20)]
    troupe("train", write_run(tmp_path, tiny, rows, reward=reward, trainer={"steps": 5}, data={"shuffle": False}))
    assert sum(line["unscored_samples"] for line in read_lines(tmp_path / "run/metrics.jsonl")) == 8 * declined


def test_ten_steps_with_nothing_to_train_on_are_saved(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS, algorithm={"mask_cut_off": True}, rollout={"ignore_eos": True})
    assert "10 steps in a row made no update" in troupe("train", run, status=1).stderr
    assert (tmp_path / "run/checkpoints/step_10").exists()


def test_the_best_checkpoint_outlasts_a_change_in_the_held_out_prompts(tmp_path, tiny):
    source = (
        "def compute_score(completions, trainer_state): return [-abs(trainer_state.global_step - 1)] * len(completions)"
    )
    sections = {"validation": {"every_steps": 1, "keep_best": True}, "checkpoint": {"keep": 1}}
    run = write_run(
        tmp_path, tiny, reward=write_reward(tmp_path, source), data={"validation": "train.jsonl"}, **sections
    )
    troupe("train", run)
    troupe("train", run, *sets({"trainer.steps": 6, "validation.samples": 2}))
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step_1", "step_3", "step_6"]


def run_whose_passes_wait(tmp_path, model, **sections):
    """The passes wait for as long as the file "hold" is there."""
    source = """
        import asyncio, pathlib

        async def compute_score(solution_str, held=None):
            while held and pathlib.Path(__file__).with_name("hold").exists():
                await asyncio.sleep(0.05)
            return len(solution_str)
    """
    write_lines(tmp_path / "held.jsonl", [{"prompt": "held", "held": True}])
    (tmp_path / "hold").touch()
    sections = {"data": {"validation": "held.jsonl"}, "validation": {"every_steps": 2}, "trainer": ENDLESS} | sections
    return write_run(tmp_path, model, reward=write_reward(tmp_path, source), **sections)


def test_an_open_pass_costs_no_checkpoint_when_its_weights_are_gone(tmp_path, tiny):
    model = shutil.copytree(tiny, tmp_path / "model")
    run = run_whose_passes_wait(tmp_path, model, trainer=ENDLESS | {"ranks": 2}, validation={"every_steps": 3})
    # With keep_best, step 3 would be saved for its pass, in a race with the cut.
    with Job("launch", run, "--set", "validation.keep_best=false") as job:
        job.wait_for(lambda: job.steps() == 3)
        os.truncate(model / "model.safetensors", 100)
        stop(job)
    with Job("launch", run) as job:
        job.wait_for(lambda: job.steps() == 6)
        os.kill(job.pid("trainer", 1), signal.SIGKILL)
        job.wait_for(lambda: job.events("restart"))
        assert job.saved_step() == 6


def test_a_pass_that_a_stop_interrupts_is_scored_after_the_resume(tmp_path, tiny):
    run = run_whose_passes_wait(tmp_path, tiny)
    with Job("train", run) as job:
        job.wait_for(lambda: job.steps() == 2)
        assert json.loads((stop(job) / "state.json").read_text())["unscored_versions"] == [0]
    (tmp_path / "hold").unlink()
    troupe("train", run, "--set", "trainer.steps=4")
    passes = read_lines(job.folder / "validation.jsonl")
    assert [line["step"] for line in passes] == [0, 2, 4]
    assert passes[0]["reward_mean"] == json.loads(troupe("eval", run).stdout)["reward_mean"]


def test_a_version_without_a_checkpoint_does_not_displace_the_best_one(tmp_path, tiny):
    validation = {"every_steps": 1, "at_start": False, "keep_best": False}
    run = run_whose_passes_wait(tmp_path, tiny, validation=validation, checkpoint={"keep": 1})
    with Job("train", run) as job:
        job.wait_for(lambda: job.steps() == 2)
        assert json.loads((stop(job) / "state.json").read_text())["unscored_versions"] == [1]
    source = "def compute_score(completions, trainer_state): return [-trainer_state.global_step] * len(completions)"
    write_reward(tmp_path, source)
    troupe("train", run, "--allow-changes", *sets({"trainer.steps": 8, "validation.keep_best": True}))
    assert [line["step"] for line in read_lines(job.folder / "validation.jsonl")] == list(range(1, 9))
    assert sorted(os.listdir(job.folder / "checkpoints")) == ["step_2", "step_8"]


def test_a_group_that_hangs_is_issued_again_at_the_stall_limit(tmp_path, tiny):
    source = """
        import asyncio
        calls = []

        async def compute_score(completions):
            calls.append(1)
            await asyncio.sleep(600 if len(calls) == 6 else 0)
            return map(len, completions)
    """
    reward = write_reward(tmp_path, source, workers=1, timeout_seconds=600)
    troupe("train", write_run(tmp_path, tiny, reward=reward, run={"stall_seconds": 3}))
    assert len(events_of(tmp_path / "run", "reissued")) == 1
    assert check_each_prompt_once(tmp_path / "run") == 12


@pytest.mark.parametrize("command", ["train", "launch"])
def test_a_stderr_that_nobody_reads_holds_nothing_up(tmp_path, tiny, command):
    source = "def compute_score(solution_str): return print('x' * 1900) or len(solution_str)"
    run = write_run(
        tmp_path, tiny, reward=write_reward(tmp_path, source), trainer=ENDLESS, checkpoint={"every_steps": 8}
    )
    with subprocess.Popen([TROUPE, command, run], stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: events_of(tmp_path / "run", "checkpoint", version=8), 60)
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()


def test_a_suspension_costs_no_call_its_deadline(tmp_path, tiny):
    source = """
        import asyncio, os, pathlib

        async def compute_score(completions):
            pathlib.Path(__file__).with_name(f"called {os.getpid()}").touch()
            for _ in range(10):
                await asyncio.sleep(0.03)
            return map(len, completions)
    """
    posted, resumed = threading.Event(), threading.Event()

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            posted.set()
            resumed.wait(60)
            time.sleep(0.2)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"1")

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        parts = [{"type": "python"}, {"type": "http", "url": f"http://127.0.0.1:{server.server_port}"}]
        reward = write_reward(tmp_path, source, type=None, parts=parts, workers=1, timeout_seconds=3, retries=0)
        sections = {"trainer": {"steps": 1, "prompts_per_step": 1}, "algorithm": {"group_size": 2}}
        with Job("train", write_run(tmp_path, tiny, reward=reward, **sections)) as job:
            called = job.wait_for(lambda: posted.is_set() and next(tmp_path.glob("called *"), None))
            with frozen(job.process.pid), frozen(int(called.name.split()[1])):
                time.sleep(4)
            resumed.set()
            assert job.wait() == 0
        server.shutdown()
    assert not job.events("timeout")

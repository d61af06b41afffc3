"""Jobs that lose a worker and go on."""

import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from jobs import ENDLESS, Job, check_each_prompt_once, frozen, is_running, slurm, wait_until
from support import SANITIZER, TROUPE, read_lines, save_model, write_run

ROLES = [("trainer", 0), ("trainer", 1), ("rollout", 0)]


def two_and_two(folder, model, **cluster):
    sections = {"trainer": ENDLESS | {"ranks": 2}, "rollout": {"workers": 2}, "checkpoint": {"every_steps": 4}}
    return write_run(folder, model, sync={"bucket_mib": 0.002}, cluster=cluster, **sections)


def goes_on_and_stops(job, role, rank, old):
    job.wait_for(lambda: job.pid(role, rank) != old and job.events("pulled", pid=job.pid(role, rank)))
    job.train(6)
    job.process.terminate()
    assert job.wait() == 143
    assert job.saved_step() == job.steps()
    check_each_prompt_once(job.folder)


@pytest.mark.parametrize("transports", ["sm,self", "tcp"])
@pytest.mark.parametrize(("role", "rank"), ROLES)
def test_a_killed_worker_is_replaced_and_no_other_process_need_be(tmp_path, tiny, role, rank, transports):
    with Job("launch", two_and_two(tmp_path, tiny), UCX_TLS=transports) as job:
        job.train(6)
        old = job.pid(role, rank)
        os.kill(old, signal.SIGKILL)
        goes_on_and_stops(job, role, rank, old)
    (lost,) = job.events("lost")
    assert (lost["role"], lost["rank"], lost["pid"]) == (role, rank, old)
    assert "killed by SIGKILL" in lost["detail"]
    assert len(job.events("restart")) == 1
    assert len(job.events("joined", role="trainer")) == (4 if role == "trainer" else 2)
    assert len(job.events("joined", role="rollout")) == (2 if role == "trainer" else 3)


@pytest.mark.parametrize(("role", "rank"), ROLES)
def test_a_frozen_worker_is_killed_at_the_deadline_and_replaced(tmp_path, tiny, role, rank):
    with Job("launch", two_and_two(tmp_path, tiny, timeout_seconds=3), UCX_TLS="tcp") as job:
        job.train(3)
        old = job.pid(role, rank)
        with frozen(old):
            goes_on_and_stops(job, role, rank, old)
            assert not is_running(old)
    assert "for 3" in job.events("lost", pid=old)[0]["detail"]


def test_a_long_computation_is_not_taken_for_a_freeze(tmp_path):
    # One group that cannot be split. So one trainer computes for seconds in a single layer, and the other waits.
    model = save_model(tmp_path / "model", max_position_embeddings=60000)
    sections = {
        "data": {"max_prompt_tokens": 59000},
        "algorithm": {"group_size": 1, "kl_coef": 0.1},
        "trainer": {"steps": 1, "ranks": 2, "prompts_per_step": 1, "threads": 1},
        "cluster": {"timeout_seconds": 2, "max_restarts": 0},
    }
    # The length that outlasts the timeout depends on the machine, and a sanitizer slows the step a hundredfold.
    for tokens in (2000, 6000, 16000, 32000):
        folder = tmp_path / str(tokens)
        folder.mkdir()
        with Job("launch", write_run(folder, model, [{"prompt": "ab" * (tokens // 2)}], **sections)) as job:
            assert job.wait(seconds=300) == 0
        assert not job.events("lost")
        if read_lines(job.folder / "metrics.jsonl")[0]["train_seconds"] > 4:
            return
    pytest.skip("this machine computes the step within the timeout")


@pytest.mark.parametrize("role", ["trainer", "rollout"])
def test_once_the_restarts_are_used_up_the_job_ends_with_the_first_cause(tmp_path, tiny, role):
    with Job("launch", two_and_two(tmp_path, tiny, max_restarts=2)) as job:
        job.wait_for(lambda: job.events("checkpoint"))
        killed = []
        for _ in range(3):
            job.wait_for(lambda: job.pid(role, 0) not in killed)
            killed.append(job.pid(role, 0))
            os.kill(killed[-1], signal.SIGKILL)
        assert job.wait() == 1
    assert job.last_line().startswith(f"troupe: {role} 0 failed: lost process {killed[0]}")
    assert "cluster.max_restarts" in job.last_line()
    assert not any(map(is_running, job.workers()))
    with Job("launch", tmp_path / "run.json", "--set", f"trainer.steps={job.saved_step() + 1}") as resumed:
        assert resumed.wait() == 0
    assert "resuming after step" in resumed.log.read_text()
    check_each_prompt_once(job.folder)


def test_a_worker_that_comes_back_after_it_was_replaced_is_refused(tmp_path, tiny):
    run = two_and_two(tmp_path, tiny)
    with Job("launch", run) as job:
        job.train(2)
        old = job.pid("rollout", 0)
        command = Path(f"/proc/{old}/cmdline").read_text().split("\0")[1:-1]
        os.kill(old, signal.SIGKILL)
        job.wait_for(lambda: job.events("lost"))
        # It is the first process in that place again, and only now gets as far as joining.
        with subprocess.Popen([TROUPE, *command], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as late:
            late.stdin.write((job.folder / "invitation.json").read_text())
            late.stdin.flush()
            assert "has been replaced" in late.stderr.read()
            assert late.wait() == 2
        job.wait_for(lambda: job.events("refused", pid=late.pid))
        goes_on_and_stops(job, "rollout", 0, old)


def test_a_sampler_that_was_added_outlives_a_restart_of_the_trainers(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS, checkpoint={"every_steps": 4})
    with Job("launch", run) as job:
        job.train(2)
        with Job("worker", run) as joiner:
            job.wait_for(lambda: job.events("first_token", rank=1))
            old = job.pid("trainer", 0)
            os.kill(old, signal.SIGKILL)
            job.wait_for(lambda: len(job.events("first_token", pid=joiner.process.pid)) == 2)
            goes_on_and_stops(job, "trainer", 0, old)
            assert joiner.wait() == 0


def test_under_a_scheduler_each_task_restarts_its_own_worker(tmp_path, tiny):
    run = two_and_two(tmp_path, tiny, timeout_seconds=3)
    with ExitStack() as stack:
        job, *others = (stack.enter_context(Job("worker", run, **slurm(task, 4))) for task in range(4))
        for role, number in [("rollout", signal.SIGKILL), ("rollout", signal.SIGSTOP), ("trainer", signal.SIGKILL)]:
            job.train(3)
            old = job.pid(role, 1)
            os.kill(old, number)
            job.wait_for(lambda role=role, old=old: job.pid(role, 1) != old)
            assert not is_running(old)
        goes_on_and_stops(job, "trainer", 1, old)
        assert [task.wait() for task in others] == [0, 0, 0]


def test_a_signal_to_a_task_between_two_of_its_workers_saves_the_job(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS)
    with Job("worker", run, **slurm(0, 2)) as first, Job("worker", run, **slurm(1, 2)) as second:
        first.train(2)
        os.kill(first.pid("rollout", 0), signal.SIGKILL)
        second.process.terminate()
        assert (first.wait(), second.wait()) == (143, 0)
    assert first.saved_step() == first.steps()


def test_a_schedulers_tasks_end_when_process_0_is_killed(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS)
    with Job("worker", run, **slurm(0, 2)) as first, Job("worker", run, **slurm(1, 2)) as second:
        first.train(2)
        first.process.kill()
        assert second.process.wait(10) == 1
        wait_until(lambda: not any(map(is_running, first.workers())), seconds=10)


@pytest.mark.skipif(SANITIZER is not None, reason="a sanitizer holds freed memory back")
def test_memory_and_descriptors_stay_flat_over_5000_steps(tmp_path, tiny):
    sections = {"algorithm": {"group_size": 2}, "rollout": {"workers": 3, "max_new_tokens": 2}}
    settings = {"deterministic": True, "log_groups_per_step": 0}
    trainer = ENDLESS | {"prompts_per_step": 1, "threads": 1}
    run = write_run(tmp_path, tiny, trainer=trainer, checkpoint={"every_steps": 100}, run=settings, **sections)
    with Job("launch", run) as job:

        def use_at(step):
            wait_until(lambda: job.saved_step() >= step or job.process.poll() is not None, seconds=600)
            folders = [Path(f"/proc/{pid}") for pid in (job.process.pid, *job.workers())]
            mib = [int((folder / "statm").read_text().split()[1]) / 256 for folder in folders]
            maps = [(folder / "maps").read_text().count("\n") for folder in folders]
            return mib, [len(os.listdir(folder / "fd")) for folder in folders], maps

        early, late = use_at(500), use_at(5500)
    print(early, late)
    for before, after, slack in zip(early, late, (8, 12, 40), strict=True):
        assert all(now - then < slack for then, now in zip(before, after, strict=True))

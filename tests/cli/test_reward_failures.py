"""Rewards that loop, throw, die and freeze, and jobs that end while one is busy."""

import os
import signal

import pytest
from jobs import ENDLESS, Job, check_each_prompt_once, events_of, is_running, wait_until
from support import read_lines, troupe, write_reward, write_run

# While the file "hold" is there, a call starts a process in a session of its own, says so, and never returns.
HOLDS = """
    import os, subprocess, time
    from pathlib import Path
    here = Path(__file__).parent

    def compute_score(solution_str):
        if (here / "hold").exists():
            child = subprocess.Popen(["sleep", "600"], start_new_session=True, env={"PATH": os.defpath})
            (here / f"held {os.getpid()} {child.pid}").touch()
            time.sleep(600)
        return len(solution_str)
"""


def hold(job):
    """The ids of a reward's process that is now stuck, and of its child."""
    folder = job.folder.parent
    (folder / "hold").touch()
    held = job.wait_for(lambda: next(folder.glob("held *"), None))
    (folder / "hold").unlink()
    held.unlink()
    return [int(word) for word in held.name.split()[1:]]


def holding_run(folder, model, **sections):
    reward = write_reward(folder, HOLDS, workers=1, timeout_seconds=600)
    return write_run(folder, model, reward=reward, trainer=ENDLESS, **sections)


def test_five_of_twenty_calls_loop_for_ever(tmp_path, tiny):
    source = """
        def compute_score(solution_str, loops):
            while loops:
                pass
            return len(solution_str)
    """
    rows = [{"prompt": f"row {i}", "loops": i == 2} for i in range(4)]
    reward = write_reward(tmp_path, source, timeout_seconds=1.5)
    troupe("train", write_run(tmp_path, tiny, rows, reward=reward, trainer={"steps": 1}, algorithm={"group_size": 5}))
    (metrics,) = read_lines(tmp_path / "run/metrics.jsonl")
    assert (metrics["samples"], metrics["unscored_samples"], metrics["timed_out_samples"]) == (20, 5, 5)
    for sample in read_lines(tmp_path / "run/rollouts.jsonl"):
        assert sample["reward"] == (None if sample["row"] == 2 else len(sample["text"]))
    killed = {event["pid"] for event in events_of(tmp_path / "run", "timeout", role="reward")}
    # A group without any score is tried once more, in case the reward was down.
    assert len(killed) == 10 and not any(map(is_running, killed))
    assert len(events_of(tmp_path / "run", "restart", role="reward")) == 10


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise KeyError('no judge')", ["Traceback", 'reward.py", line 5, in compute_score', "KeyError: 'no judge'"]),
        ("os.kill(os.getpid(), 9)", ["2 tries failed", "was killed by SIGKILL"]),
    ],
)
def test_a_reward_that_always_fails_saves_and_stops_the_run(tmp_path, tiny, fault, words):
    source = f"""
        import os
        def compute_score(completions, trainer_state):
            if trainer_state.global_step == 2:
                {fault}
            return map(len, completions)
    """
    run = write_run(tmp_path, tiny, reward=write_reward(tmp_path, source, retries=1), sync={"max_staleness": 0})
    said = troupe("train", run, status=1).stderr
    assert all(word in said for word in ["could not be scored", *words]), said
    assert (tmp_path / "run/checkpoints/step_2").exists()


def test_a_killed_or_frozen_process_is_replaced_and_nothing_is_lost(tmp_path, tiny):
    with Job("train", holding_run(tmp_path, tiny, cluster={"timeout_seconds": 1})) as job:
        for strike, cause in ((signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "frozen")):
            job.train(1)
            pid, child = hold(job)
            assert pid == job.pid("reward", 0)
            os.kill(pid, strike)
            job.train(4)
            assert cause in job.events("lost", role="reward", pid=pid)[0]["detail"]
            assert not is_running(pid) and not is_running(child)
        stuck = hold(job)
        job.process.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    assert not any(map(is_running, stuck))
    assert job.saved_step() == job.steps()
    check_each_prompt_once(job.folder)
    assert all(line["reward"] == len(line["text"]) for line in read_lines(job.folder / "rollouts.jsonl"))


def test_no_process_of_a_reward_outlives_a_trainer_restart_or_a_killed_job(tmp_path, tiny):
    with Job("launch", holding_run(tmp_path, tiny)) as job:
        job.train(1)
        stuck = hold(job)
        os.kill(job.pid("trainer", 0), signal.SIGKILL)
        job.wait_for(lambda: job.pid("reward", 0) != stuck[0])
        assert not any(map(is_running, stuck))
        stuck = hold(job)
        job.process.kill()
        assert wait_until(lambda: not any(map(is_running, stuck)), 10)

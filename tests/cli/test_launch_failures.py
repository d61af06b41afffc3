"""Jobs of several processes that cannot start, are stopped, or lose a process."""

import os
import signal
import time
from contextlib import ExitStack

import pytest
from jobs import ENDLESS, Job, frozen, is_running, stand_in_for_ssh, wait_until
from support import read_lines, save_model, troupe, write_run


def resume(run, saved):
    troupe("launch", run, "--set", f"trainer.steps={saved + 1}")
    assert [line["step"] for line in read_lines(run.parent / "run/metrics.jsonl")] == list(range(1, saved + 2))


@pytest.mark.parametrize("through_ssh", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_launcher(tmp_path, tiny, number, through_ssh):
    cluster = {"hosts": ["127.0.0.2"], "ssh": stand_in_for_ssh(tmp_path)} if through_ssh else {}
    run = write_run(tmp_path, tiny, trainer=ENDLESS | {"ranks": 2}, rollout={"workers": 2}, cluster=cluster)
    with Job("launch", run) as job:
        job.train(3)
        job.process.send_signal(number)
        status = job.wait()
        wait_until(lambda: not any(map(is_running, job.workers())), seconds=10)
    if number == signal.SIGTERM:
        assert status == 143
        assert job.saved_step() == job.steps()
        resume(run, job.saved_step())


def test_a_signal_to_the_launcher_and_its_ssh_clients_saves(tmp_path, tiny):
    ssh = stand_in_for_ssh(tmp_path, f"echo $$ >>{tmp_path}/clients")
    run = write_run(tmp_path, tiny, trainer=ENDLESS, cluster={"hosts": ["127.0.0.2"], "ssh": ssh})
    with Job("launch", run) as job:
        job.train(3)
        for pid in (*(tmp_path / "clients").read_text().split(), job.process.pid):
            os.kill(int(pid), signal.SIGTERM)
        assert job.wait() == 143
    assert job.saved_step() == job.steps() >= 3


@pytest.mark.parametrize(("role", "rank"), [("trainer", 0), ("trainer", 1), ("rollout", 0)])
def test_without_restarts_a_killed_worker_is_the_last_thing_printed(tmp_path, tiny, role, rank):
    sections = {"trainer": ENDLESS | {"ranks": 2}, "rollout": {"workers": 3}, "sync": {"bucket_mib": 0.002}}
    run = write_run(tmp_path, tiny, cluster={"max_restarts": 0}, **sections)
    with Job("launch", run) as job:
        job.train(3)
        os.kill(job.pid(role, rank), signal.SIGKILL)
        assert job.wait() == 1
    assert job.last_line().startswith(f"troupe: {role} {rank} failed: lost process {job.pid(role, rank)}")
    assert "killed by SIGKILL" in job.last_line()
    assert not any(map(is_running, job.workers()))
    if (role, rank) != ("trainer", 0):
        assert job.saved_step() == job.steps()


@pytest.mark.parametrize("transports", ["sm,self", "tcp"])
def test_when_a_relay_dies_in_mid_transfer_its_readers_turn_to_the_source(tmp_path, transports):
    # Thousands of buckets, so that a transfer lasts long enough to be hit.
    model = save_model(tmp_path / "model", hidden_size=96, intermediate_size=400)
    sections = {
        "trainer": ENDLESS,
        "sync": {"bucket_mib": 0.0005, "every_steps": 1000},
        "rollout": {"max_new_tokens": 99},
        # A checkpoint in such buckets would use up the system's shared-memory segments.
        "checkpoint": {"every_steps": 0},
    }
    run = write_run(tmp_path, model, **sections)
    with Job("launch", run, UCX_TLS=transports) as job, ExitStack() as stack:
        job.train(1)

        def join(rank):
            joiner = stack.enter_context(Job("worker", run, UCX_TLS=transports))
            return joiner, job.wait_for(lambda: job.events("link", role="rollout", rank=rank))[0]["detail"]

        # Rollout 0 takes two readers, and then the first of them is the nearest peer.
        joiners = []
        for rank in (1, 2):
            joiners.append(join(rank)[0])
            job.wait_for(lambda rank=rank: job.events("pulled", role="rollout", rank=rank))
        assert "from rollout 1" in join(3)[1]
        joiners[0].process.kill()
        pulled = job.wait_for(lambda: job.events("pulled", role="rollout", rank=3))
    assert "rollout 1" in job.events("rerouted", rank=3)[0]["detail"]
    assert pulled[0]["detail"] == "from loader 0"


def test_a_host_that_never_joins_is_named_at_the_deadline(tmp_path, tiny):
    ssh = stand_in_for_ssh(tmp_path, f'[ "$1" = 127.0.0.3 ] && {{ sleep 600 & echo $! >{tmp_path}/pid; wait; }}')
    cluster = {"hosts": ["127.0.0.2", "127.0.0.3"], "ssh": ssh, "join_seconds": 8}
    run = write_run(tmp_path, tiny, cluster=cluster, run={"stall_seconds": 2})
    last = troupe("launch", run, status=1).stderr.splitlines()[-1]
    assert "did not join within 8 s: rollout 0 on 127.0.0.3." in last
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())), seconds=10)


@pytest.mark.parametrize(
    ("script", "settings", "status", "words"),
    [
        ("echo Permission denied >&2; exit 255", {}, 1, "ended with status 255 after: Permission denied"),
        ("", {"program": "/no/such/troupe"}, 1, "/no/such/troupe"),
        ("", {"ssh": ["no-such-ssh"]}, 2, "cannot run no-such-ssh"),
        ('set -- "$1" "$(echo "$2" | sed s/DEVICES=lo/DEVICES=mlx9:1/)"', {}, 2, "UCX_NET_DEVICES names mlx9:1"),
    ],
)
def test_a_host_that_cannot_start_says_why(tmp_path, tiny, script, settings, status, words):
    cluster = {"hosts": ["localhost", "127.0.0.2"], "ssh": stand_in_for_ssh(tmp_path, script)} | settings
    assert words in troupe("launch", write_run(tmp_path, tiny, cluster=cluster), status=status).stderr.splitlines()[-1]


# An address that is reserved for documentation. Each of these is refused before anything is sent, and ssh cannot run.
ELSEWHERE = {"hosts": ["192.0.2.1"], "ssh": ["false"]}


@pytest.mark.parametrize(
    ("command", "cluster", "devices", "words"),
    [
        ("train", {}, "mlx9:1", ["UCX_NET_DEVICES names mlx9:1", "lo (127.0.0.1)"]),
        ("launch", {}, "lo,eth99", ["UCX_NET_DEVICES names eth99", "lo (127.0.0.1)"]),
        ("launch", {"interface": "eth99"}, "lo", ["cluster.interface is eth99", "lo (127.0.0.1)"]),
        ("launch", ELSEWHERE | {"interface": "lo"}, "lo", ["cluster.interface is lo, which is loopback"]),
        ("check", ELSEWHERE | {"interface": "lo"}, "lo", ["other hosts cannot reach"]),
        ("launch", {"devices_per_host": 1}, "lo", ["need 2 devices"]),
        ("launch", {"devices_per_host": "all"}, "lo", ['must be "auto", or a whole number']),
        ("launch", {"hosts": ["-oProxyCommand=x"]}, "lo", ["is no host name"]),
        ("launch", {"hosts": ["a,b"]}, "lo", ["an entry of its own"]),
        ("launch", {"ssh": []}, "lo", ["cluster.ssh is empty"]),
        ("worker", {}, "lo", ["no job of several processes is running"]),
    ],
)
def test_a_cluster_that_cannot_work_is_refused_at_once(tmp_path, tiny, command, cluster, devices, words):
    run = write_run(tmp_path, tiny, cluster=cluster)
    message = troupe(command, run, status=2, env=os.environ | {"UCX_NET_DEVICES": devices}).stderr
    assert all(part in message for part in words), message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("whole_job", [False, True])
def test_a_job_that_is_suspended_past_the_timeout_goes_on(tmp_path, tiny, whole_job):
    run = write_run(tmp_path, tiny, trainer=ENDLESS | {"ranks": 2}, cluster={"timeout_seconds": 3})
    with Job("launch", run) as job:
        job.train(2)
        with ExitStack() as stack:
            for pid in [job.process.pid, *(job.workers() if whole_job else [])]:
                stack.enter_context(frozen(pid))
            time.sleep(5)
        job.train(10)

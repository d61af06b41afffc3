"""Tasks that meet at MASTER_ADDR, under the real torchrun and as Kubernetes' training operators start them."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from jobs import ENDLESS, Job, slurm
from reference import SGD, check_change_in_weights
from support import TROUPE, troupe, write_run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write_meeting(folder, model, **sections):
    (folder / "secret").write_text(secrets.token_hex(32) + "\n")
    return write_run(folder, model, cluster={"secret_file": "secret", "port": free_port()}, **sections)


def place(rank):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}


def test_torchrun_places_the_workers_also_within_a_slurm_job(tmp_path, tiny):
    run = write_meeting(tmp_path, tiny, trainer=SGD, rollout={"tensor_parallel": 2})
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=3", "--no-python"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, TROUPE, "worker", run]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | slurm(0, 1))
    assert result.returncode == 0, result.stderr
    check_change_in_weights(tiny, tmp_path / "run")


def test_a_task_needs_only_the_run_file_and_the_secret(tmp_path, tiny):
    run, far = write_meeting(tmp_path, tiny, trainer=ENDLESS), tmp_path / "far"
    far.mkdir()
    shutil.copy(run, far)
    (far / "secret").write_text(secrets.token_hex(32))
    # The copy has been through an editor on Windows.
    copy = "\ufeff" + (tmp_path / "secret").read_text().replace("\n", "\r\n")
    with Job("worker", run, **place(0)) as first:
        first.wait_for(lambda: first.events("listening"))
        with Job("worker", far / "run.json", "--set", "cluster.join_seconds=1", **place(1)) as stranger:
            assert stranger.wait() == 1 and "does not share this secret" in stranger.last_line()
        (far / "secret").write_bytes(copy.encode())
        with Job("worker", far / "run.json", "--set", "model.path=/absent", **place(1)):
            first.train(2)
            os.kill(first.pid("rollout", 0), signal.SIGKILL)
            first.train(5)
        # That task has been killed, and the operator starts it again.
        with Job("worker", far / "run.json", **place(1)) as third:
            first.train(5)
            third.process.terminate()
            assert (first.wait(), third.wait()) == (143, 0)
    assert first.saved_step() == first.steps() and not (far / "run").exists()


def test_a_task_fails_when_task_0_is_killed(tmp_path, tiny):
    run = write_meeting(tmp_path, tiny, trainer=ENDLESS)
    with Job("worker", run, **place(0)) as first, Job("worker", run, **place(1)) as second:
        first.train(1)
        first.process.kill()
        assert second.wait() == 1 and "has lost its job" in second.last_line()


@pytest.mark.parametrize(
    ("content", "words"), [(None, "need a secret in"), ("short", "32 to 200"), ("a b" * 20, "one word")]
)
def test_a_job_without_a_good_secret_is_refused(tmp_path, tiny, content, words):
    run = write_meeting(tmp_path, tiny) if content else write_run(tmp_path, tiny)
    (tmp_path / "secret").write_text(content or "")
    for rank in (0, 1):
        assert words in troupe("worker", run, env=os.environ | place(rank), status=2).stderr

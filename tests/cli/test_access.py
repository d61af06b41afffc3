"""Who can reach a job's memory, and who can read its keys."""

import socket
import stat
from pathlib import Path

from jobs import ENDLESS, Job, listeners
from support import troupe, write_reward, write_run
from test_tools import hermes, save_caller, write_tools

KEY = "sk-not-for-others"


def four_workers(folder, model):
    return write_run(folder, model, trainer=ENDLESS | {"ranks": 2}, rollout={"workers": 2})


def listening_ports(job):
    return [port for _, port in listeners(job)]


def test_on_one_host_only_the_port_that_asks_for_the_secret_is_open_and_memory_is_private(tmp_path, tiny):
    with Job("launch", four_workers(tmp_path, tiny)) as job:
        job.train(2)
        assert listening_ports(job) == [int(job.events("listening")[0]["detail"].split(":")[1])]
        own = {str(pid) for pid in [job.process.pid, *job.workers()]}
        segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
        modes = {int(segment[2], 8) & 0o777 for segment in segments if segment[4] in own}
        assert modes == {0o600}
    assert "UCX:" not in job.log.read_text()


def is_turned_away(caller):
    try:
        return caller.recv(1) == b""
    except ConnectionResetError:
        return True


def test_over_tcp_a_caller_without_the_secret_is_turned_away_from_every_port(tmp_path, tiny):
    with Job("launch", four_workers(tmp_path, tiny), UCX_TLS="tcp") as job:
        job.train(2)
        ports = listening_ports(job)
        assert len(ports) > 5
        callers = [socket.create_connection(("127.0.0.1", port), timeout=60) for port in 2 * ports]
        # One caller of each port says nothing, and one gives a greeting of zeros.
        for caller in callers[len(ports) :]:
            caller.sendall(bytes(544))
        lobby = int(job.events("listening")[0]["detail"].split(":")[1])
        for caller, port in zip(callers, 2 * ports, strict=True):
            with caller:
                assert port == lobby or is_turned_away(caller)
        job.train(2)
        assert not job.events("lost")


def holds_key(path):
    return KEY.encode() in path.read_bytes()


def test_a_key_in_a_setting_or_an_error_stays_in_files_that_only_the_user_reads(tmp_path):
    tools = f"""
        def search():
            raise PermissionError("bad key {KEY}")
    """
    reward = write_reward(
        tmp_path, "def compute_score(solution_str, key): return len(solution_str)", kwargs={"key": KEY}
    )
    model = save_caller(tmp_path / "model", [hermes("search")])
    troupe("train", write_tools(tmp_path, model, tools, "search", reward=reward), umask=0o022)
    private = [path for path in (tmp_path / "run").rglob("*") if path.is_file() and holds_key(path)]
    assert {"config.json", "rollouts.jsonl"} <= {path.name for path in private}
    assert not holds_key(tmp_path / "run/report.html")
    assert [path for path in private if stat.S_IMODE(path.stat().st_mode) != 0o600] == []

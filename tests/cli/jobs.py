"""Runs jobs of several processes that a test watches and interferes with while they run."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from support import TROUPE

ENDLESS = {"steps": 10**6}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def listeners(job):
    """Returns each address, in the kernel's hexadecimal form, and port on which the job's own processes listen."""
    own = set()
    for pid in [job.process.pid, *job.workers()]:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            # A running process may close a descriptor after it has been listed.
            with contextlib.suppress(FileNotFoundError):
                own.add(os.readlink(descriptor))
    tables = [Path(f"/proc/{job.process.pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    ends = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    return {(address, int(port, 16)) for address, port in ends}


def whole_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def events_of(folder, name, **wanted):
    wanted["event"] = name
    return [event for event in whole_lines(folder / "events.jsonl") if wanted.items() <= event.items()]


def slurm(task, count, job=7):
    return {"SLURM_PROCID": str(task), "SLURM_NTASKS": str(count), "SLURM_JOB_ID": str(job), "SLURM_STEP_ID": "0"}


def check_each_prompt_once(folder):
    """Checks that write_run's ten rows are trained once an epoch, in groups of eight. Returns the number of groups."""
    steps = [line["step"] for line in whole_lines(folder / "metrics.jsonl")]
    assert steps == list(range(1, len(steps) + 1))
    rows = [(line["epoch"], line["row"], line["sample"]) for line in whole_lines(folder / "rollouts.jsonl")]
    assert len(set(rows)) == len(rows) > 32 * (len(steps) - 1)
    assert [epoch for epoch, _, _ in rows] == [i // 80 for i in range(len(rows))]
    return len(rows) // 8


def stand_in_for_ssh(folder, script=""):
    """Returns a cluster.ssh that runs `script` ($1 is the host), then the command in a bare environment like sshd's."""
    path = folder / "ssh"
    path.write_text(f'#!/bin/sh\n{script}\ncd / && env -i PATH="$PATH" sh -c "$2"\n')
    path.chmod(0o755)
    return [str(path)]


class Job:
    """Runs a command in the background. Its run file is one from write_run."""

    count = 0

    def __init__(self, command, run, *arguments, program=None, **variables):
        Job.count += 1
        self.folder = run.parent / "run"
        self.log = run.parent / f"output{Job.count}.txt"
        with self.log.open("w") as log:
            words = [program or TROUPE, *filter(None, [command]), run, *map(str, arguments)]
            self.process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | variables)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        # pytest shows this if the test has failed.
        print(self.log.read_text()[-3000:])

    def events(self, name, **wanted):
        return events_of(self.folder, name, **wanted)

    def steps(self):
        return len(whole_lines(self.folder / "metrics.jsonl"))

    def wait_for(self, condition):
        result = wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None
        return result

    def train(self, steps):
        """Waits for this many more steps."""
        goal = self.steps() + steps
        self.wait_for(lambda: self.steps() >= goal)

    def pid(self, role, rank):
        return self.events("joined", role=role, rank=rank)[-1]["pid"]

    def workers(self):
        return [event["pid"] for event in self.events("joined")]

    def wait(self, seconds=120):
        return self.process.wait(seconds)

    def last_line(self):
        return self.log.read_text().splitlines()[-1]

    def saved_step(self):
        return max((int(path.name[5:]) for path in self.folder.glob("checkpoints/step_*")), default=0)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        if is_running(pid):
            os.kill(pid, signal.SIGCONT)

"""Kills, freezes and cuts off the processes of a deterministic job, and compares its results with a calm run's."""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hosts

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 2
# Each round has all of these, in an order of its own.
ROUND = ["kill trainer", "kill rollout", "kill rollout", "kill trainer", "kill job"]
ROUND += ["freeze trainer", "freeze rollout", "freeze rollout", "cut host", "cut host"]
# With --all-roles, a round strikes these too. The last three are those of tests/programs/all_roles.cpp.
FURTHER_ROLES = ["teacher", "reward_model", "chain", "shaper", "watcher"]
# With --split, the model has experts, and both roles have several ranks.
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SPLIT = {"tensor_parallel": 2, "dtype": "bfloat16", "workers": 2}


def lines_of(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def further_sections(folder: Path) -> dict[str, Any]:
    """Saves a teacher and a reward model, and returns the sections of a run with both and with a critic."""
    import transformers

    tiny = ROOT / "examples/tiny-model"
    config = transformers.AutoConfig.from_pretrained(tiny, num_labels=1)
    kinds = {"teacher": transformers.AutoModelForCausalLM, "scorer": transformers.AutoModelForSequenceClassification}
    transformers.set_seed(0)
    for name, kind in kinds.items():
        kind.from_config(config).save_pretrained(shutil.copytree(tiny, folder / name))
    return {
        "algorithm": {"name": "ppo"},
        "teacher": {"path": str(folder / "teacher"), "workers": 2},
        "reward": {"type": "model", "path": str(folder / "scorer")},
    }


def write_run(folder: Path, network: list[hosts.Host], options: argparse.Namespace) -> Path:
    cluster: dict[str, Any] = {"timeout_seconds": TIMEOUT_SECONDS, "max_restarts": 1000}
    if network:
        ssh = hosts.write_ssh(folder / "ssh", network)
        cluster |= {"hosts": [host.address for host in network], "ssh": [str(ssh)]}
    run: dict[str, Any] = {
        "model": {"path": str(ROOT / "examples/tiny-model"), "random_weights": True, "device": "cpu"},
        "data": {"task": "largest_digit"},
        # The reward is for an even length. The learning rate is so low that nearly every step still has a gradient.
        "reward": {"type": "regex", "pattern": r"\A(..)*\z"},
        "rollout": {"workers": 3, "max_new_tokens": 24},
        "trainer": {"steps": 10**6, "ranks": 2, "threads": 1, "learning_rate": 1e-5},
        # There are many buckets, so that faults happen during transfers.
        "sync": {"bucket_mib": 0.02},
        "checkpoint": {"every_steps": 5},
        "cluster": cluster,
        "run": {"dir": "chaos", "deterministic": True},
    }
    if options.split:
        run["model"]["config_overrides"] = EXPERTS
        run["rollout"] |= SPLIT | {"update_in_place": options.seed % 2 == 1}
        run["trainer"] |= {"expert_parallel": 2, "context_parallel": 2}
    if options.agent:
        run["agent"] = {"path": str(Path(__file__).with_name("chaos_agent.py")), "workers": 2, "retries": 1000}
    (folder / "run.json").write_text(json.dumps(run | (further_sections(folder) if options.all_roles else {})))
    return folder / "run.json"


class Job:
    def __init__(self, troupe: Path, run: Path) -> None:
        self.command: list[str | Path] = [troupe, "launch", run]
        self.folder, self.log = run.parent / "chaos", run.parent / "output.txt"
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        self.await_steps()

    def await_steps(self) -> None:
        """Waits until the log has grown twice. A restart cuts it back first."""
        metrics, sizes, deadline = self.folder / "metrics.jsonl", list[int](), time.monotonic() + 120
        while len(sizes) < 3:
            size = metrics.stat().st_size if metrics.exists() else 0
            sizes = [earlier for earlier in sizes if earlier < size] + [size]
            if self.process.poll() is not None or time.monotonic() > deadline:
                status = self.process.returncode
                sys.exit(f"the job has {'hung' if status is None else f'ended with {status}'}: see {self.log}")
            time.sleep(0.02)

    def workers(self, role: str) -> Iterator[int]:
        """Yields the ids of the job's processes that have this role. A worker counts even before it has joined."""
        parents = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        children = {pid for pid, parent in parents.items() if parent == self.process.pid}
        if role == "agent":
            # An agent runs under a shell of the job's. The log also has older ids, which the system may have reused.
            events = lines_of(self.folder / "events.jsonl")
            joined = {event["pid"] for event in events if (event["event"], event["role"]) == ("joined", role)}
            yield from (pid for pid in joined if parents.get(pid) in children)
        for pid in children:
            with contextlib.suppress(OSError):
                if f"--role\0{role}\0" in Path(f"/proc/{pid}/cmdline").read_text():
                    yield pid


def strike(job: Job, fault: str, network: list[hosts.Host], dice: random.Random, kills: dict[int, float]) -> None:
    action, target = fault.split()
    # Half of the freezes and cuts are too short to be noticed.
    seconds, choice = dice.uniform(0, 2 * TIMEOUT_SECONDS), dice.randrange(6)
    if target == "job":
        job.process.kill()
        job.process.wait()
        return job.start()
    if target == "host":
        network[choice % len(network)].cut_off()
        time.sleep(seconds)
        return network[choice % len(network)].connect()
    while not (workers := sorted(job.workers(target))):
        job.await_steps()
    pid = workers[choice % len(workers)]
    with contextlib.suppress(ProcessLookupError):
        if action == "kill":
            kills[pid] = time.time()
        os.kill(pid, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        time.sleep(0 if action == "kill" else seconds)
        if pid in job.workers(target):
            os.kill(pid, signal.SIGCONT)
    return None


def compare(troupe: Path, run: Path, steps: int) -> None:
    """Ends the job in peace, runs as many steps in one process with one sampler, and exits unless all is equal."""
    calm = ["--set", f"run.dir={run.parent}/calm", "--set", "rollout.workers=1", "--set", "checkpoint.every_steps=0"]
    for command in (["launch", str(run)], ["train", str(run), *calm]):
        result = subprocess.run([troupe, *command, "--set", f"trainer.steps={steps}"], capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(result.stderr[-2000:])
    last = run.parent / f"calm/checkpoints/step_{steps}"
    stored = [path.relative_to(run.parent / "calm") for path in last.rglob("*.safetensors")]
    # Whether a checkpoint keeps an older version depends on whether its validation pass had ended by then.
    stored = [path for path in stored if path.parent.name != "versions" or (run.parent / "chaos" / path).exists()]
    for name in (Path("final/model.safetensors"), *stored, Path("rollouts.jsonl")):
        both = ((run.parent / folder / name).read_bytes() for folder in ("chaos", "calm"))
        if len({re.sub(rb'"agent/seconds":[^,]*', b"", content) for content in both}) > 1:
            sys.exit(f"{name} differs from that of the calm run: see {run.parent}")
    metrics = lines_of(run.parent / "chaos/metrics.jsonl")
    if [line["step"] for line in metrics] != list(range(1, steps + 1)):
        sys.exit(f"metrics.jsonl does not have each step once: see {run.parent}")
    learning = sum(line["grad_norm"] > 0 for line in metrics)
    print(f"weights, moments and samples equal the calm run's after {steps} steps, {learning} of them with a gradient")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe", type=Path)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--all-roles", action="store_true", help="adds a teacher, a critic and every other role")
    parser.add_argument("--agent", action="store_true", help="has an agent play the samples, and strikes that too")
    parser.add_argument(
        "--split", action="store_true", help="divides a model with experts among the ranks of each role"
    )
    arguments = parser.parse_args()
    troupe = arguments.troupe.with_name("test_all_roles") if arguments.all_roles else arguments.troupe
    network = [hosts.Host(number) for number in (2, 3, 4)] if hosts.enter_namespaces() else []
    if not network:
        print("this system gives no network namespaces, so no host is cut off")
    os.environ.update({"UCX_NET_DEVICES": "eth0", "UCX_TLS": "tcp"} if network else {"UCX_NET_DEVICES": "lo"})

    dice, kinds = random.Random(arguments.seed), [fault for fault in ROUND if network or fault != "cut host"]
    if arguments.all_roles:
        kinds += [f"{action} {role}" for action in ("kill", "freeze") for role in FURTHER_ROLES]
    if arguments.split:
        kinds += ["kill rollout_follower", "freeze rollout_follower"]
    if arguments.agent:
        kinds += ["kill agent", "freeze agent"]
    faults = [fault for _ in range(arguments.faults) for fault in dice.sample(kinds, len(kinds))][: arguments.faults]
    run = write_run(Path(tempfile.mkdtemp(prefix="troupe-chaos-")), network, arguments)
    job, kills = Job(troupe, run), dict[int, float]()
    try:
        for fault in faults:
            # Otherwise it strikes while the job is still recovering.
            if dice.random() < 0.6:
                job.await_steps()
            time.sleep(dice.uniform(0, 0.5))
            strike(job, fault, network, dice, kills)
        job.await_steps()
        job.process.terminate()
        if job.process.wait(120) != 128 + signal.SIGTERM:
            sys.exit(f"the job did not stop in order: see {job.log}")
    finally:
        job.process.kill()

    events = lines_of(job.folder / "events.jsonl")
    restarts = Counter(e["role"] for e in events if e["event"] == "restart")
    delays = [e["time"] - kills[e["pid"]] for e in events if e["event"] == "lost" and e["pid"] in kills]
    print(f"{len(faults)} faults:", ", ".join(f"{fault} {count}" for fault, count in sorted(Counter(faults).items())))
    print("restarts:", ", ".join(f"{role} {count}" for role, count in sorted(restarts.items())))
    print(f"the slowest of {len(delays)} deaths was noticed after {max(delays, default=0):.2f} s")
    compare(troupe, run, len(lines_of(job.folder / "metrics.jsonl")) + 3)
    shutil.rmtree(run.parent)


if __name__ == "__main__":
    main()

"""Weight sync and gradient sums on 1 GiB of weights, each beside its peer. Troupe's sync is that of a real job.

The model is a Llama in float32, TCP is over loopback, and times are medians of five after two that warm up.

`sync` sets a weight sync beside ucx_perftest, one memcpy, Gloo's broadcast, and saving and loading safetensors.
ucx_perftest neither checks nor stores what it moves. `sums` adds the gradients of two ranks, with no work to overlap on
either side. DDP's time is that of its backward pass less the same pass under no_sync. `fan_out` counts the copies of a
version that the trainer sends to 8 samplers.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from harness import HUGE_PAGES, built, read_jsonl, run, say

TRANSPORTS = {"shared memory": "sm,self", "TCP": "tcp"}
# Troupe sets these for itself, so ucx_perftest runs both with and without them.
TCP_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
GIB = 1 << 30
REPEATS = 7
# The first two syncs take the page faults of the buckets, and of the sampler's two copies.
WARM = 2


def ucx(transport: str) -> dict[str, str]:
    return {"UCX_TLS": TRANSPORTS[transport], "UCX_NET_DEVICES": "lo"}


def report(what: str, ours: float, theirs: float, unit: str) -> None:
    print(f"{what:<62}{ours:>10.4g} against {theirs:>8.4g} {unit:<5} ratio {ours / theirs:.3g}", flush=True)


@dataclass(frozen=True)
class Job:
    events: list[Any]
    metrics: list[Any]

    def figures(self, event: str, role: str, figure: str) -> list[float]:
        lines = [line for line in self.events if (line["event"], line["role"]) == (event, role)]
        return [line[figure] for line in lines if line["version"] > WARM]

    def stall(self) -> float:
        return median(float(line["sync_seconds"]) for line in self.metrics[WARM:-1])


def launch(model: Path, transport: str, steps: int, workers: int = 1, bucket_mib: int = 64) -> Job:
    """Runs an on-policy job, so that nothing computes during a transfer."""
    say(f"Troupe: {workers} receivers over {transport}")
    folder = model.parent
    (folder / "train.jsonl").write_text('{"prompt": "123="}\n')
    settings = {
        "model": {"path": str(model)},
        "data": {"train": "train.jsonl"},
        "reward": {"type": "regex", "pattern": "x"},
        "algorithm": {"group_size": 1},
        "rollout": {"workers": workers, "max_new_tokens": 3, "ignore_eos": True},
        "trainer": {"steps": steps, "prompts_per_step": workers, "optimizer": "sgd"},
        "sync": {"max_staleness": 0, "bucket_mib": bucket_mib},
        "run": {"dir": "run"},
    }
    (folder / "run.json").write_text(json.dumps(settings))
    run([built("troupe"), "launch", folder / "run.json"], ucx(transport))
    job = Job(read_jsonl(folder / "run/events.jsonl"), read_jsonl(folder / "run/metrics.jsonl"))
    shutil.rmtree(folder / "run")
    return job


def perftest(variables: dict[str, str], test: str, size: int) -> float:
    """Returns the rate of ucx_perftest in bytes per second, measured over 1 GiB."""
    program = "ucx_perftest"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with subprocess.Popen([program, "-p", port], env=os.environ | variables, stdout=subprocess.DEVNULL) as server:
        try:
            time.sleep(1)
            options = ["-t", test, "-s", str(size), "-n", str(GIB // size), "-w", "4", "-f"]
            columns = run([program, "127.0.0.1", "-p", port, *options], variables).stdout.split()
        finally:
            server.kill()
    return float(columns[-3]) * (1 << 20)


def peer(job: str, model: Path) -> dict[str, float]:
    say(f"PyTorch: {job}")
    finished = run([sys.executable, Path(__file__).with_name("torch_peers.py"), job, model, str(REPEATS)], HUGE_PAGES)
    return {name: median(seconds[WARM:]) for name, seconds in finished.result().items()} if finished.stdout else {}


def compare_sync(model: Path) -> None:
    peers = peer("in_one_process", model) | peer("broadcast", model)
    for transport in TRANSPORTS:
        settings = (
            {"as it comes": {}, "with Troupe's segments": TCP_SEGMENTS} if transport == "TCP" else {"as it comes": {}}
        )
        cases = [(test, size) for test in ("ucp_get", "tag_bw") for size in (1 << 20, 64 << 20)]
        best = {name: max(perftest(ucx(transport) | more, *case) for case in cases) for name, more in settings.items()}
        job = launch(model, transport, REPEATS + 1)
        seconds, size = (
            median(job.figures("pulled", "rollout", "seconds")),
            job.figures("pulled", "rollout", "bytes")[0],
        )
        pause = max(job.figures("swapped", "rollout", "pause_seconds"))
        decode = min(job.figures("swapped", "rollout", "decode_step_seconds"))
        for name, rate in best.items():
            report(f"{transport}: transfer, and ucx_perftest {name}", size / seconds / 1e9, rate / 1e9, "GB/s")
        report(f"{transport}: the trainer's stall, and one memcpy", job.stall(), peers["memcpy"], "s")
        report(f"{transport}: the longest pause, and the shortest decode step", pause * 1e3, decode * 1e3, "ms")
        report(f"{transport}: stall and transfer, and Gloo's broadcast", job.stall() + seconds, peers["broadcast"], "s")
        report(
            f"{transport}: stall and transfer, and save-then-load", job.stall() + seconds, peers["save_then_load"], "s"
        )


def compare_fan_out(model: Path) -> None:
    job = launch(model, "shared memory", WARM + 2, workers=8, bucket_mib=16)
    served = [line for line in job.events if line["event"] == "served" and line["role"] == "trainer"]
    sent = sum(line["bytes"] for line in served if line["version"] == WARM + 1)
    received = job.figures("pulled", "rollout", "bytes")
    assert len(received) == 8
    report("bytes that the source sends to 8 receivers, and one copy", sent / GIB, received[0] / GIB, "GiB")


def sum_seconds(model: Path, transport: str) -> float:
    return float(median(run([built("bench_all_reduce"), model, str(REPEATS)], ucx(transport)).result()[WARM:]))


def compare_sums(model: Path) -> None:
    peers = peer("ddp", model)
    for transport in TRANSPORTS:
        seconds = sum_seconds(model, transport)
        report(f"{transport}: gradient sum, and DDP's on Gloo", seconds, peers["ddp"], "s")
        report(f"{transport}: gradient sum, and Gloo's bare all-reduce", seconds, peers["gloo"], "s")


def main() -> None:
    parts = ["sync", "sums", "fan_out"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="fan_out needs 21 GiB of memory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model"
        peer("make_model", model)
        if "sync" in (args.only or parts):
            compare_sync(model)
        if "sums" in (args.only or parts):
            compare_sums(model)
        if "fan_out" in (args.only or parts):
            compare_fan_out(model)


if __name__ == "__main__":
    main()

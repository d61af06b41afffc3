"""Writes the last table of docs/performance.md, with a sentence for each of the smaller benchmarks."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import agent_step
import cluster
import data
import gateway
import harness
import logprob_head
import memory
import reward_latency
from results import SECONDS, Results, table


def span(ratios: Iterable[float]) -> str:
    ordered = sorted(ratios)
    return f"{ordered[0]:.2f} to {ordered[-1]:.2f}"


def output_layer() -> str:
    ours, theirs = logprob_head.measure("troupe"), logprob_head.measure("torch")
    time, peak = (ours[name] / theirs[name] for name in ours)
    return f"The output layer takes {time:.2f} of PyTorch's time and {peak:.2f} of its memory."


def calls() -> str:
    first, eighth, last = (turn["median ms"] for turn in gateway.measure().values())
    return f"A call takes {first:.1f} ms in the first turn, {eighth:.1f} in the eighth and {last:.1f} in the eightieth."


def long_episodes() -> str:
    works = (agent_step.Workload(1, 2, turns, 16) for turns in (20, 40, 80))
    short, middle, long = (agent_step.measure("troupe", 1, work)[SECONDS] for work in works)
    return f"Episodes of 20, 40 and 80 turns take {short:.0f}, {middle:.0f} and {long:.0f} seconds."


def coordinator() -> str:
    groups = float(harness.run([harness.built("bench_coordinator")]).stdout.split()[0])
    return f"Process 0 handles {round(groups, -2):,.0f} groups a second from 1,024 samplers."


def predicted_memory() -> str:
    rows = memory.measure("predict", "plain", "2 x optimizer", "hybrid", "experts")
    workers = span(row["ratio"] for name, row in rows.items() if not name.endswith("process"))
    first = span(row["ratio"] for name, row in rows.items() if name.endswith("process"))
    return f"In four layouts, `troupe check` predicts {workers} of a worker's peak, and {first} of process 0's."


def context_memory() -> str:
    shares = span(row["over 1 / ranks"] for name, row in memory.measure("context").items() if "1 ranks" not in name)
    return f"A context-parallel rank's activations are {shares} times an even share."


def loading() -> str:
    rows = memory.measure("loading")
    one, four = (rows[name]["Troupe, s"] / rows[name]["from_pretrained, s"] for name in ("1 ranks", "4 ranks"))
    return (
        f"On 4 ranks, loading takes {rows['4 ranks']['ratio']:.2f} of the memory of `from_pretrained`, and "
        f"{four:.2f} of its time. On one rank it takes {one:.1f} times its time. "
        "Only Troupe's figures include gradients."
    )


def slow_reward() -> str:
    hidden = reward_latency.race(12, short=True)["asynchronous"]["latency hidden, %"]
    return f"The asynchronous mode hides {hidden:.0f}% of a reward that takes as long as a step."


def many_rows() -> str:
    few, many = data.race(1_000_000, "1,000 rows", "JSONL").values()
    seconds, mib = (many[name] - few[name] for name in few)
    return f"A million rows delay the first step by {seconds:.1f} seconds, and take {mib:.0f} MiB."


def gradient_sums() -> str:
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        model = Path(folder) / "model"
        cluster.peer("make_model", model)
        theirs = cluster.peer("ddp", model)["ddp"]
        shared, tcp = (cluster.sum_seconds(model, transport) / theirs for transport in cluster.TRANSPORTS)
    return f"A gradient sum takes {shared:.2f} of DDP's time in shared memory, and {tcp:.2f} over TCP."


def simulated() -> str:
    said = harness.run([harness.built("bench_simulated_cluster")]).stdout
    (gain,) = map(float, re.findall(r"1024 \| fully asynchronous .* ([\d.]+) \|", said))
    return (
        f"In a **simulation** with assumed times, 1,024 asynchronous workers have {gain:.1f} times the throughput of "
        "on-policy ones."
    )


# The keys are the arguments of scripts/bench that print each benchmark's figures in full.
SENTENCES = {
    "logprob_head": output_layer,
    "gateway": calls,
    "agent_step --long": long_episodes,
    "coordinator": coordinator,
    "memory predict": predicted_memory,
    "memory context": context_memory,
    "memory loading": loading,
    "reward_latency --short --steps 12": slow_reward,
    "data": many_rows,
    "cluster": gradient_sums,
    "simulated_cluster": simulated,
}


def others(results: Results) -> str:
    rows = ([f"`{name}`", results.of(name, sentence)] for name, sentence in SENTENCES.items())
    return table(["`scripts/bench`", "result"], *rows)

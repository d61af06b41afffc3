"""Builds the tables of docs/performance.md that time decoding, the trainer's pass and weight sync."""

import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import cluster
import delta_sync
import harness
import standard_step
from results import Results, table, verdict

BATCHES = {32: 1.75, 8: 1.4}
# Each format gives rollout.dtype and rollout.quantization for the sampler. llama.cpp's formats are in the same order.
FORMATS = {
    "float32": ("float32", "none"),
    "bfloat16": ("bfloat16", "none"),
    "float16": ("float16", "none"),
    "int8": ("float32", "int8"),
}
FORMATS_OF_PEER = ("F32", "BF16", "F16", "Q8_0")


def log_prob_gap(dtype: str, quantization: str) -> float:
    """Returns the mean log-prob gap in a run's second step, when the weights are no longer exact in 16 bits."""
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        settings = {"run.dir": folder, "rollout.dtype": dtype, "rollout.quantization": quantization}
        words = harness.sets(
            settings
            | {"trainer.steps": 2, "sync.max_staleness": 0, "validation.at_start": False, "rollout.record_mib": 0}
        )
        harness.run([harness.built("troupe"), "train", harness.ROOT / "examples/quickstart.json", *words])
        gap: float = harness.read_jsonl(Path(folder) / "metrics.jsonl")[-1]["logprob_gap_mean"]
    return gap


def decoding_rates(results: Results) -> Any:
    """Returns Troupe's tokens per second and llama.cpp's, by format and batch."""

    def measure() -> Any:
        peer: list[str | Path] = [harness.environment("llama") / "bin/python", harness.ROOT / "bench/llama_peer.py"]
        ours = {
            name: {batch: results.compute("decode", str(batch), *words)["tokens_per_second"] for batch in BATCHES}
            for name, words in FORMATS.items()
        }
        return ours, harness.run([*peer, results.model, *map(str, BATCHES)]).result()

    return results.of("decoding", measure)


def best_of_llama(results: Results, batch: int) -> tuple[float, str]:
    return max((rates[str(batch)], kind) for kind, rates in decoding_rates(results)[1].items())


def decoding(results: Results) -> str:
    ours, theirs = decoding_rates(results)
    rows = [["batch", "Troupe in float32", "llama.cpp's best format", "ratio", "goal"]]
    for batch, goal in BATCHES.items():
        rate = ours["float32"][str(batch)]
        best, kind = best_of_llama(results, batch)
        rows.append([str(batch), f"{rate:.0f}", f"{best:.0f} ({kind})", *verdict(rate / best, goal)])
    each = [["weights", *(f"batch {batch}: Troupe, llama.cpp" for batch in BATCHES), "Troupe's mean log-prob gap"]]
    for (name, words), peer in zip(FORMATS.items(), FORMATS_OF_PEER, strict=True):
        gap = results.of(f"gap in {name}", log_prob_gap, *words)
        each.append([name, *(f"{ours[name][str(b)]:.0f}, {theirs[peer][str(b)]:.0f}" for b in BATCHES), f"{gap:.1e}"])
    each.append(["4 bits", *(f"none, {theirs['Q4_0'][str(batch)]:.0f}" for batch in BATCHES), ""])
    return table(*rows) + "\n" + table(*each)


def decoding_by_context(tokenizer_from: Path) -> dict[str, float]:
    """Returns the milliseconds per step at batch 8, in a model of nothing but delta layers."""
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        model = standard_step.save_small(Path(folder), "hybrid", tokenizer_from, attention_interval=99)
        decode: list[str | Path] = [harness.built("bench_compute"), model, "decode", "8", "float32", "none"]
        return {n: 8e3 / harness.run([*decode, n]).result()["tokens_per_second"] for n in ("96", "1024", "8192")}


def recurrent_decoding(results: Results) -> str:
    steps = results.of("recurrent decoding", decoding_by_context, results.model)
    return table(["tokens of context", *steps], ["ms per decode step", *(f"{ms:.1f}" for ms in steps.values())])


def trainer_figures(results: Results) -> Any:
    return results.of("trainer", results.compute, "train")


def trainer(results: Results) -> str:
    figures = trainer_figures(results)
    rate, peak, memory = figures["gflops"], figures["peak_gflops"], figures["read_gb_per_second"]
    header = ["GFLOP/s", "the FMA peak", "share of it", "goal", "reading memory, GB/s"]
    return table(header, [f"{rate:.0f}", f"{peak:.0f}", *verdict(rate / peak, 0.8), f"{memory:.0f}"])


def sync_seconds() -> dict[str, list[float]]:
    """Returns the stall, the transfer and Gloo's broadcast, by transport."""
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        model = Path(folder) / "model"
        cluster.peer("make_model", model)
        gloo = cluster.peer("broadcast", model)["broadcast"]
        jobs = {transport: cluster.launch(model, transport, cluster.REPEATS + 1) for transport in cluster.TRANSPORTS}
    return {
        name: [job.stall(), median(job.figures("pulled", "rollout", "seconds")), gloo] for name, job in jobs.items()
    }


def weight_sync(results: Results) -> str:
    rows = [["1 GiB over", "the trainer's stall, ms", "the transfer", "Gloo's broadcast", "times as fast", "goal"]]
    for (name, seconds), goal in zip(results.of("weight sync", sync_seconds).items(), (2, 1), strict=True):
        rows.append([name, *(f"{1e3 * part:.0f}" for part in seconds), *verdict(seconds[2] / sum(seconds[:2]), goal)])
    return table(*rows)


def changes(results: Results) -> str:
    runs = results.of("delta sync", delta_sync.race)
    rows = [["a version", "changes", "whole", "ratio"]]
    for name, ours in runs["changes"].items():
        rows.append([name, f"{ours:.1f}", f"{runs['whole'][name]:.1f}", f"{ours / runs['whole'][name]:.3f}"])
    return table(*rows)

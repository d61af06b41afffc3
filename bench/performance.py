#!/usr/bin/env python3
"""Runs each benchmark of speed beside its peer, and writes the tables of docs/performance.md."""

import argparse
import json
import math
import random
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any

import harness
import quickstart
import standard_step
from standard_step import STANDARD, Workload

PAGE = harness.ROOT / "docs/performance.md"
BATCHES = {32: 1.5, 8: 1.2}
# The sampler's weights: rollout.dtype and rollout.quantization. llama.cpp's are in the same order.
FORMATS = {
    "float32": ("float32", "none"),
    "bfloat16": ("bfloat16", "none"),
    "float16": ("float16", "none"),
    "int8": ("float32", "int8"),
}
FORMATS_OF_PEER = ("F32", "BF16", "F16", "Q8_0")


def long_tail() -> tuple[int, ...]:
    """A step's lengths: the quantiles of a log-normal whose median is 32 and whose last one is 512, shuffled."""
    scores = [NormalDist().inv_cdf((i + 0.5) / 32) for i in range(32)]
    lengths = [round(32 * math.exp(score / scores[-1] * math.log(512 / 32))) for score in scores]
    return tuple(random.Random(0).sample(lengths, len(lengths)))


@dataclass(frozen=True)
class Race:
    work: Workload
    goal: float
    steps: int


RACES = {
    "the standard step": Race(STANDARD, 2.6, 6),
    "long prompts": Race(Workload(prompts=2, group_size=16, prompt_tokens=512, trl_options=("--micro-batch=2",)), 6, 2),
    "long-tailed lengths": Race(Workload(lengths=long_tail(), trl_options=("--micro-batch=1", "--cache=paged")), 4, 2),
}
HYBRID = Workload(small="hybrid", trl_options=("--micro-batch=2",))
EXPERTS = Workload(small="experts", trl_options=("--micro-batch=8",))
LEAN = {"trainer.activation_checkpointing": ["layer"], "rollout.max_sequences": 32}
WIDE = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 18, "num_key_value_heads": 6}
# With their steps.
SCALED = {
    "10 times the context": (replace(STANDARD, prompt_tokens=960, lengths=(640,)), 1),
    "10 times the group size": (replace(STANDARD, group_size=80), 1),
    "4 times the model": (replace(STANDARD, overrides=WIDE | {"head_dim": 64, "num_hidden_layers": 34}), 3),
}


class Results:
    """Keeps each result in a folder, so that the same command goes on after a break."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, standard_step.fetch_model()
        self.config = json.loads((self.model / "config.json").read_text())

    def of(self, name: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        path = self.folder / f"{name}.json"
        if not path.exists():
            harness.say(f"--- {name}")
            path.write_text(json.dumps(measure(*arguments)))
        return json.loads(path.read_text())

    def compute(self, *words: str) -> Any:
        return harness.run([harness.built("bench_compute"), self.model, *words]).result()


def table(*rows: list[str]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def verdict(ratio: float, goal: float | None) -> list[str]:
    return [f"{ratio:.2f}", "" if goal is None else f"{goal}" if ratio >= goal else f"{goal}: **missed**"]


def race(entry: Race) -> dict[str, dict[str, float]]:
    return {name: standard_step.measure(name, entry.steps, entry.work) for name in standard_step.CONTESTANTS}


def whole_steps(results: Results) -> str:
    rows = [["work", "Troupe", "TRL", "times as good", "goal", "limit"]]
    peak = results.of("trainer", results.compute, "train")["peak_gflops"] * 1e9
    for name, entry in RACES.items():
        figures = results.of(name, race, entry)
        # Two operations for each product, once to sample and three times to train.
        limit = figures["trl"]["seconds per step"] / (8 * size_of(entry.work, results.config)[0] / peak)
        goals = {"seconds per step": entry.goal, "peak memory, GiB": None}
        if entry.work is STANDARD:
            goals |= {"peak memory, GiB": 1, "seconds to first token": None}
        for measure, goal in goals.items():
            ours, theirs = figures["troupe"][measure], figures["trl"][measure]
            rows.append([f"{name}: {measure}", f"{ours:.1f}", f"{theirs:.1f}", *verdict(theirs / ours, goal)])
            rows[-1].append(f"{limit:.1f}" if measure == "seconds per step" else "")
    return table(*rows)


def decoding_by_context(tokenizer_from: Path) -> dict[str, float]:
    """Milliseconds per step at batch 8, in a model of nothing but delta layers."""
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        model = standard_step.save_small(Path(folder), "hybrid", tokenizer_from, attention_interval=99)
        decode: list[str | Path] = [harness.built("bench_compute"), model, "decode", "8", "float32", "none"]
        return {n: 8e3 / harness.run([*decode, n]).result()["tokens_per_second"] for n in ("96", "1024", "8192")}


def small_model(results: Results, work: Workload, lean: dict[str, Any]) -> str:
    trl = results.of(f"{work.small}, TRL", standard_step.measure, "trl", 3, work)
    runs = {
        name: results.of(f"{work.small}, {name}", standard_step.measure, "troupe", 6, replace(work, settings=settings))
        for name, settings in {"Troupe": {}, "Troupe, with less memory": lean}.items()
    }
    seconds, memory = "seconds per step", "peak memory, GiB"
    rows = [["", seconds, "times as fast", "goal", memory, "TRL's over ours", "goal"]]
    rows.append(["TRL", f"{trl[seconds]:.1f}", "", "", f"{trl[memory]:.1f}", "", ""])
    for name, ours in runs.items():
        rows.append([name, f"{ours[seconds]:.1f}", *verdict(trl[seconds] / ours[seconds], 3.5)])
        rows[-1] += [f"{ours[memory]:.1f}", *verdict(trl[memory] / ours[memory], 1)]
    return table(*rows)


def experts(results: Results) -> str:
    return small_model(results, EXPERTS, {"rollout.update_in_place": True})


def hybrid(results: Results) -> str:
    steps = results.of("hybrid, decoding", decoding_by_context, results.model)
    times = table(["tokens of context", *steps], ["ms per decode step", *(f"{ms:.1f}" for ms in steps.values())])
    return small_model(results, HYBRID, LEAN) + "\n" + times


def race_to_reward() -> dict[str, list[Any]]:
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        runs = {name: quickstart.troupe(Path(folder), 0, *mode) for name, mode in quickstart.MODES.items()}
        return {"TRL": quickstart.trl(Path(folder), 0, "--until-learnt")} | runs


def time_to_reward(results: Results) -> str:
    rows, times = [["", "steps", "seconds", "times as fast"]], {}
    for name, steps in results.of("time to reward", race_to_reward).items():
        end = next((end for end in range(len(steps) + 1) if quickstart.has_learnt(steps[:end])), None)
        times[name] = steps[end - 1]["elapsed_seconds"] if end else math.inf
        rows.append([name, str(end or "not reached"), f"{times[name]:.0f}", f"{times['TRL'] / times[name]:.1f}"])
    return table(*rows)


def log_prob_gap(dtype: str, quantization: str) -> float:
    """In the second step of a run, when the weights are no longer exact in 16 bits."""
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        settings = {"run.dir": folder, "rollout.dtype": dtype, "rollout.quantization": quantization}
        words = harness.sets(settings | {"trainer.steps": 2, "sync.max_staleness": 0, "validation.at_start": False})
        harness.run([harness.built("troupe"), "train", harness.ROOT / "examples/quickstart.json", *words])
        gap: float = harness.read_jsonl(Path(folder) / "metrics.jsonl")[-1]["logprob_gap_mean"]
    return gap


def decoding(results: Results) -> str:
    def measure() -> Any:
        peer: list[str | Path] = [harness.environment("llama") / "bin/python", harness.ROOT / "bench/llama_peer.py"]
        ours = {
            name: {batch: results.compute("decode", str(batch), *words)["tokens_per_second"] for batch in BATCHES}
            for name, words in FORMATS.items()
        }
        return ours, harness.run([*peer, results.model, *map(str, BATCHES)]).result()

    ours, theirs = results.of("decoding", measure)
    rows = [["batch", "Troupe in float32", "llama.cpp's best format", "ratio", "goal"]]
    for batch, goal in BATCHES.items():
        rate = ours["float32"][str(batch)]
        best, kind = max((rates[str(batch)], kind) for kind, rates in theirs.items())
        rows.append([str(batch), f"{rate:.0f}", f"{best:.0f} ({kind})", *verdict(rate / best, goal)])
    each = [["weights", *(f"batch {batch}: Troupe, llama.cpp" for batch in BATCHES), "Troupe's mean log-prob gap"]]
    for (name, words), peer in zip(FORMATS.items(), FORMATS_OF_PEER, strict=True):
        gap = results.of(f"gap in {name}", log_prob_gap, *words)
        each.append([name, *(f"{ours[name][str(b)]:.0f}, {theirs[peer][str(b)]:.0f}" for b in BATCHES), f"{gap:.1e}"])
    each.append(["4 bits", *(f"none, {theirs['Q4_0'][str(batch)]:.0f}" for batch in BATCHES), ""])
    return table(*rows) + "\n" + table(*each)


def trainer(results: Results) -> str:
    figures = results.of("trainer", results.compute, "train")
    rate, peak, memory = figures["gflops"], figures["peak_gflops"], figures["read_gb_per_second"]
    header = ["GFLOP/s", "the FMA peak", "share of it", "goal", "reading memory, GB/s"]
    return table(header, [f"{rate:.0f}", f"{peak:.0f}", *verdict(rate / peak, 0.8), f"{memory:.0f}"])


def size_of(work: Workload, config: Any) -> tuple[float, float]:
    """A step's forward multiply-adds, and its state: weights, gradients, moments, and a group's activations."""
    shape = config | work.overrides
    width, layers, inner = shape["hidden_size"], shape["num_hidden_layers"], shape["intermediate_size"]
    kv_width = 2 * width * shape["num_key_value_heads"] // shape["num_attention_heads"]
    body, head = layers * width * (2 * width + kv_width + 3 * inner), width * shape["vocab_size"]
    prompt, lengths = work.prompt_tokens, [length for group in work.groups() for length in group]
    rows = work.prompts * prompt + sum(lengths)
    pairs = work.prompts * prompt * prompt / 2 + sum(length * (prompt + length / 2) for length in lengths)
    products = rows * body + sum(lengths) * head + 2 * pairs * width * layers
    return products, 4 * (body + head) + rows / work.prompts * layers * (6 * width + kv_width + 3 * inner)


def scaling(results: Results) -> str:
    def figures_of(name: str, work: Workload, steps: int) -> list[float]:
        figures = results.of(f"scaled, {name}", standard_step.measure, "troupe", steps, work)
        products, state = size_of(work, results.config)
        return [figures["seconds per step"], products, figures["peak memory, GiB"], state]

    rows = [["work", "steps", "seconds each", "growth", "of the products", "GiB", "growth", "of the state"]]
    for name, (work, steps) in SCALED.items():
        values, first = figures_of(name, work, steps), figures_of(f"{steps} standard steps", STANDARD, steps)
        growth = [f"{value / base:.1f}" for value, base in zip(values, first, strict=True)]
        rows.append([name, str(steps), f"{values[0]:.1f}", *growth[:2], f"{values[2]:.1f}", *growth[2:]])
    return table(*rows)


def hardware() -> str:
    about = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    vectors = "AVX-512" if "avx512f" in about["flags"].split() else "no AVX-512"
    processor = f"{about['model name']} (family {about['cpu family']}, model {about['model']})"
    return f"{harness.CORES} cores of {processor}, {vectors}."


def main() -> None:
    parts = {part.__name__: part for part in (trainer, decoding, whole_steps, hybrid, experts, scaling, time_to_reward)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the results, so that the same command goes on after a break")
    parser.add_argument("--only", choices=parts, nargs="+", help="leaves the other tables as they are")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        results = Results(folder)
        for name in arguments.only or parts:
            text = f"{parts[name](results)}\nOn {results.of('hardware', hardware)}\n"
            print(text)
            before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
            PAGE.write_text(before + start + text + rest[rest.index("<!-- end -->") :])


if __name__ == "__main__":
    main()

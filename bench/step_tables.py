"""Builds the tables of docs/performance.md that time whole runs."""

import math
import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any

import agent_step
import distillation
import part_tables
import quickstart
import sft
import standard_step
from results import MEMORY, SECONDS, Results, table, verdict
from standard_step import ON_POLICY, STANDARD, Workload


def long_tail() -> tuple[int, ...]:
    """Returns a step's lengths, which are shuffled quantiles of a log-normal. The median is 32 and the largest 512."""
    scores = [NormalDist().inv_cdf((i + 0.5) / 32) for i in range(32)]
    lengths = [round(32 * math.exp(score / scores[-1] * math.log(512 / 32))) for score in scores]
    return tuple(random.Random(0).sample(lengths, len(lengths)))


@dataclass(frozen=True)
class Race:
    work: Workload
    steps: int
    goal: float | None
    memory_goal: float | None = 1.2
    # Where it differs, TRL takes this many steps, or has the run of this other race.
    trl_steps: int = 0
    trl_of: str = ""


RACES = {
    "the standard step": Race(STANDARD, 6, 3.3),
    "the same, on-policy": Race(replace(STANDARD, settings=ON_POLICY), 6, 4, 1, trl_of="the standard step"),
    "on-policy, without the recording": Race(
        replace(STANDARD, settings=ON_POLICY | {"rollout.record_mib": 0}), 6, None, None, trl_of="the standard step"
    ),
    "the standard step, deterministic": Race(
        replace(STANDARD, settings={"run.deterministic": True}), 6, None, None, trl_of="the standard step"
    ),
    "long prompts": Race(Workload(prompts=2, group_size=16, prompt_tokens=512, trl_options=("--micro-batch=2",)), 2, 8),
    "long-tailed lengths": Race(
        Workload(
            lengths=long_tail(),
            settings={"trainer.micro_batch_tokens": 768},
            trl_options=("--micro-batch=1", "--cache=paged"),
        ),
        2,
        5.2,
    ),
    "a hybrid": Race(Workload(small="hybrid", trl_options=("--micro-batch=2",)), 6, 4, trl_steps=3),
    "a mixture of experts": Race(Workload(small="experts", trl_options=("--micro-batch=8",)), 6, 4, trl_steps=3),
}
WIDE = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 18, "num_key_value_heads": 6}
# Each entry gives a workload and its number of steps.
SCALED = {
    "10 times the context": (replace(STANDARD, prompt_tokens=960, lengths=(640,)), 1),
    "10 times the group size": (replace(STANDARD, group_size=80), 1),
    "4 times the model": (replace(STANDARD, overrides=WIDE | {"head_dim": 64, "num_hidden_layers": 34}), 3),
}


def figures_of(results: Results, name: str) -> tuple[Any, Any]:
    """Returns Troupe's figures and TRL's."""
    race, peer = RACES[name], RACES[name].trl_of or name
    ours = results.of(f"{name}, Troupe", standard_step.measure, "troupe", race.steps, race.work)
    return ours, results.of(
        f"{peer}, TRL", standard_step.measure, "trl", race.trl_steps or race.steps, RACES[peer].work
    )


def step_table(rows: dict[str, tuple[Any, Any, float | None, float | None]]) -> str:
    """Each row has Troupe's figures, TRL's, and the goals for speed and for memory."""
    lines = [
        ["work", "Troupe, s", "TRL, s", "times as fast", "goal", "Troupe, GiB", "TRL, GiB", "TRL's over ours", "goal"]
    ]
    for name, (ours, theirs, *goals) in rows.items():
        lines.append([name])
        for measure, goal in zip((SECONDS, MEMORY), goals, strict=True):
            lines[-1] += [
                f"{ours[measure]:.1f}",
                f"{theirs[measure]:.1f}",
                *verdict(theirs[measure] / ours[measure], goal),
            ]
    return table(*lines)


def whole_steps(results: Results) -> str:
    rows = {name: (*figures_of(results, name), race.goal, race.memory_goal) for name, race in RACES.items()}
    ours, theirs = (figures["seconds to first token"] for figures in rows["the standard step"][:2])
    # A step has two operations for each product, once to sample and three times to train.
    least = 8 * size_of(STANDARD, results.config)[0] / part_tables.trainer_figures(results)["peak_gflops"] / 1e9
    return (
        f"{step_table(rows)}\n"
        f"The standard step's products would take {least:.1f} s at [the FMA peak](#the-trainer), "
        f"and {least * 3 / 4:.1f} s with one forward pass.\n"
        f"Its first token comes after {ours:.1f} s, and TRL's after {theirs:.1f} s.\n"
    )


def other_trainers(results: Results) -> str:
    def both(name: str, measure: Any, *arguments: Any) -> tuple[Any, Any]:
        return results.of(f"{name}, Troupe", measure, "troupe", *arguments), results.of(
            f"{name}, TRL", measure, "trl", *arguments
        )

    tuned = results.of("sft", sft.race, 6)
    episodes = both("episodes", agent_step.measure, 1, agent_step.Workload(), ("--cache=static", "--micro-batch=2"))
    return step_table(
        {
            "distillation": (*both("distillation", distillation.measure, 4), 2.5, 1.2),
            "SFT": (tuned["troupe"], tuned["trl"], 1.2, 1.2),
            "episodes of 8 turns": (*episodes, 3.3, 1.2),
        }
    )


def harder_baseline(results: Results) -> str:
    training = results.of("shared prompts, PyTorch", standard_step.measure, "pytorch", 3)[SECONDS]
    rate, kind = part_tables.best_of_llama(results, 32)
    decoding = sum(length - 1 for group in STANDARD.groups() for length in group) / rate
    rows = [
        ["Troupe", "seconds per step", "PyTorch's training", f"llama.cpp's decoding ({kind})", "times as fast", "goal"]
    ]
    for mode, name in {"asynchronous": "the standard step", "on-policy": "the same, on-policy"}.items():
        ours = figures_of(results, name)[0][SECONDS]
        rows.append(
            [mode, f"{ours:.1f}", f"{training:.1f}", f"{decoding:.1f}", *verdict((training + decoding) / ours, 1.5)]
        )
    return table(*rows)


def bfloat16(results: Results) -> str:
    work = replace(STANDARD, dtype="bfloat16")
    ours = results.of("bfloat16, Troupe", standard_step.measure, "troupe", 6, work)
    theirs = results.of("bfloat16, TRL", standard_step.measure, "trl", 3, work)
    return step_table({"the standard step in bfloat16": (ours, theirs, None, None)})


def race_to_reward() -> dict[str, list[Any]]:
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        runs = {
            "Troupe, by default": quickstart.troupe(Path(folder), 0, 2, decoupled=True),
            "Troupe, on-policy": quickstart.troupe(Path(folder), 0, 0, decoupled=False),
        }
        return {"TRL": quickstart.trl(Path(folder), 0, "--until-learnt")} | runs


def time_to_reward(results: Results) -> str:
    rows, times = [["", "steps", "seconds", "times as fast", "goal"]], {}
    for name, steps in results.of("time to reward", race_to_reward).items():
        end = next((end for end in range(len(steps) + 1) if quickstart.has_learnt(steps[:end])), None)
        times[name] = steps[end - 1]["elapsed_seconds"] if end else math.inf
        rows.append([name, str(end or "not reached"), f"{times[name]:.0f}"])
        rows[-1] += verdict(times["TRL"] / times[name], 6.5 if "default" in name else None)
    return table(*rows)


def size_of(work: Workload, config: Any) -> tuple[float, float]:
    """Returns a step's forward multiply-adds and its state: weights, gradients, moments and a group's activations."""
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
    def sizes_of(name: str, work: Workload, steps: int) -> list[float]:
        figures = results.of(f"scaled, {name}", standard_step.measure, "troupe", steps, work)
        products, state = size_of(work, results.config)
        return [figures[SECONDS], products, figures[MEMORY], state]

    rows = [
        [
            "work",
            "steps",
            "seconds each",
            "growth",
            "of the products",
            "their growth over time's",
            "goal",
            "GiB",
            "growth",
            "of the state",
        ]
    ]
    for name, (work, steps) in SCALED.items():
        values, first = sizes_of(name, work, steps), sizes_of(f"{steps} standard steps", STANDARD, steps)
        growth = [f"{value / base:.1f}" for value, base in zip(values, first, strict=True)]
        keeps_up = verdict(values[1] / first[1] / (values[0] / first[0]), 1 if "context" in name else None)
        rows.append([name, str(steps), f"{values[0]:.1f}", *growth[:2], *keeps_up, f"{values[2]:.1f}", *growth[2:]])
    return table(*rows)

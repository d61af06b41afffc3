#!/usr/bin/env python3
"""Times a GRPO step of episodes with several turns, in Troupe through the gateway and in TRL's GRPOTrainer.

Troupe's agent calls the gateway with OpenAI's client, and TRL gets the environment as an `environment_factory`. Both
have micro-batches of two episodes.

With --long it shows instead how Troupe's time and memory grow with the turns of an episode. One group of two
episodes then has 16 + 16 tokens a turn. Each length runs a second time with an agent that rewrites every reply, so that
each turn is a branch.
"""

import argparse
import json
import math
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
import standard_step
from tokenizers import Tokenizer

HERE = Path(__file__).parent
# TRL wants a template that shows calls. This one adds no schema to the prompt, so both sides have the same tokens.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPT_TOKENS = 256


@dataclass(frozen=True)
class Workload:
    prompts: int = 4
    group_size: int = 8
    turns: int = 8
    # The model samples this many tokens a turn. The environment adds as many, counting the template's tokens.
    turn_tokens: int = 32
    # The agent replaces each reply in its history, so that each turn is a branch.
    rewrites: bool = False

    def tokens(self) -> int:
        """Counts the tokens that follow the prompts of a step."""
        return self.prompts * self.group_size * (2 * self.turns - 1) * self.turn_tokens


def write_run(folder: Path, model: Path, steps: int, work: Workload) -> Path:
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def markup_tokens(role: str, before: str = "") -> int:
        return len(tokenizer.encode(f"{before}<|im_start|>{role}\nA<|im_end|>\n<|im_start|>assistant\n").ids) - 1

    # A first letter keeps the line break before it a token of its own.
    texts = standard_step.make_prompts(model, steps * work.prompts, PROMPT_TOKENS - markup_tokens("user") - 1)
    shared = {
        "words": re.findall(" [a-z]+", texts[0]),
        "answer_words": work.turn_tokens - markup_tokens("tool", "<|im_end|>\n"),
        "turns": work.turns,
        "turn_tokens": work.turn_tokens,
        "rewrites": work.rewrites,
    }
    harness.write_jsonl(
        folder / "train.jsonl", [shared | {"prompt": [{"role": "user", "content": "A" + text}]} for text in texts]
    )
    step = standard_step.Workload(work.prompts, work.group_size, PROMPT_TOKENS, (work.turns * work.turn_tokens,))
    path = standard_step.write_run_file(folder, model, steps, 0, step)
    run = json.loads(path.read_text())
    del run["reward"]
    run["model"]["chat_template"] = TEMPLATE
    run["agent"] = {
        "path": str(HERE / "environment.py"),
        "interpreter": str(harness.environment("clients") / "bin/python"),
    }
    run["trainer"]["micro_batch_tokens"] = PROMPT_TOKENS + 4 * work.turns * work.turn_tokens
    path.write_text(json.dumps(run))
    return path


def measure(contestant: str, steps: int, work: Workload, trl_options: tuple[str, ...] = ()) -> dict[str, float]:
    harness.say(f"{contestant}: {steps} steps of {work}")
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        path = write_run(Path(temporary), standard_step.fetch_model(), steps, work)
        metrics: list[Any]
        if contestant == "troupe":
            process = harness.run([harness.built("troupe"), "train", path])
            metrics = harness.read_jsonl(path.with_suffix("") / "metrics.jsonl")
        else:
            variables = harness.fastest_pytorch() | {"HF_HUB_OFFLINE": "1"}
            process = harness.run([sys.executable, HERE / "trl_agent.py", path, *trl_options], variables)
            metrics = process.result()
    found = {(line["prompt_tokens"], line["completion_tokens"]) for line in metrics}
    expected = (work.prompts * PROMPT_TOKENS, work.tokens())
    # A turn whose last token happens to be the template's end token is not given another.
    if not work.rewrites and not all(math.dist(counts, expected) < work.tokens() / 1000 for counts in found):
        sys.exit(f"{contestant} should have had {expected} prompt and later tokens in each step, but had {found}")
    figures = {"seconds per step": metrics[-1]["elapsed_seconds"] / steps, "peak memory, GiB": process.peak_mib / 1024}
    if work.prompts == 1:
        figures["tokens in the tree"] = metrics[0]["prompt_tokens"] + metrics[0]["completion_tokens"]
        figures["context tokens computed"] = work.group_size * metrics[0]["reward/computed_context"]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="steps per run (default: %(default)s)")
    parser.add_argument("--only", choices=("troupe", "trl"), help="run just this one")
    parser.add_argument("--cache", choices=("static", "dynamic", "paged"), default="static", help="TRL's KV cache")
    parser.add_argument("--micro-batch", type=int, default=2, help="TRL's sequences per pass (default: %(default)s)")
    parser.add_argument("--long", action="store_true", help="one group of two, at 20, 40 and 80 turns")
    arguments = parser.parse_args()
    if arguments.long:
        for rewrites in (False, True):
            columns = {
                f"{turns} turns": measure("troupe", 1, Workload(1, 2, turns, 16, rewrites)) for turns in (20, 40, 80)
            }
            harness.print_table(columns, ratios=False)
        return
    options = (f"--cache={arguments.cache}", f"--micro-batch={arguments.micro_batch}")
    names = [arguments.only] if arguments.only else ["troupe", "trl"]
    harness.print_table({name: measure(name, arguments.steps, Workload(), options) for name in names})


if __name__ == "__main__":
    main()

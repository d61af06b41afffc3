#!/usr/bin/env python3
"""Times a distillation step with the standard step's tokens, in Troupe and in TRL's DistillationTrainer."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import harness
import standard_step

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def measure(name: str, steps: int, micro_batch: int = 8) -> dict[str, float]:
    model, teacher = standard_step.fetch_model(), standard_step.fetch_model(TEACHER)
    prompts = standard_step.make_prompts(model, steps * standard_step.PROMPTS_PER_STEP)
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        harness.write_jsonl(folder / "train.jsonl", [{"prompt": prompt} for prompt in prompts])
        path = standard_step.write_run_file(folder, model, steps, 0)
        run = json.loads(path.read_text()) | {"teacher": {"path": str(teacher)}, "reward": {}}
        run["algorithm"]["name"] = "distill"
        path.write_text(json.dumps(run))
        if name == "troupe":
            process = harness.run([harness.built("troupe"), "train", path])
            metrics = harness.read_jsonl(path.with_suffix("") / "metrics.jsonl")
        else:
            peer = Path(__file__).with_name("trl_trainers.py")
            command: list[str | Path] = [sys.executable, peer, path, f"--micro-batch={micro_batch}"]
            process = harness.run(command, harness.fastest_pytorch())
            metrics = process.result()
    standard_step.check_work(name, metrics, steps)
    return {"seconds per step": metrics[-1]["elapsed_seconds"] / steps, "peak memory, GiB": process.peak_mib / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="steps per run (default: %(default)s)")
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's sequences per pass (default: %(default)s)")
    parser.add_argument("--only", choices=("troupe", "trl"), help="run just this one")
    arguments = parser.parse_args()
    names = [arguments.only] if arguments.only else ["troupe", "trl"]
    harness.print_table({name: measure(name, arguments.steps, arguments.micro_batch) for name in names})


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times a run's first step and takes its peak memory, on many rows in verl's layout, with SmolLM2's tokenizer.

The model has one narrow layer, so that only the data is measured. A thousand rows are compared with a million, as JSONL
and as Parquet. Under the tight limit no prompt is sure to fit, so trainer.epochs has to tokenize them all.
"""

import argparse
import json
import random
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import standard_step

TEXT = (
    "Ann has 12 apples and buys 7 more each day. How many will her brother have after 3 weeks, if she gives him half?"
)
# Nearly all prompts are sure to fit the first limit by their bytes, and none is sure to fit the second.
CASES = {
    "1,000 rows": ("few.jsonl", 1024, "steps"),
    "JSONL": ("many.jsonl", 1024, "steps"),
    "Parquet": ("many.parquet", 1024, "steps"),
    "JSONL, epochs": ("many.jsonl", 1024, "epochs"),
    "JSONL, tight limit": ("many.jsonl", 128, "steps"),
    "JSONL, tight limit, epochs": ("many.jsonl", 128, "epochs"),
}


def write_data(folder: Path, rows: int) -> None:
    """Writes the rows. It runs in a process of its own, since a child's peak memory starts at its parent's."""
    import pyarrow.json
    import pyarrow.parquet

    dice = random.Random(0)
    texts = [" ".join(dice.choices(TEXT.split(), k=dice.randrange(30, 80))) for _ in range(10_000)]
    for name, count in (("few.jsonl", 1000), ("many.jsonl", rows)):
        with (folder / name).open("w") as file:
            for i in range(count):
                row = {
                    "data_source": "sums",
                    "prompt": [{"role": "user", "content": f"{i}. {dice.choice(texts)}"}],
                    "reward_model": {"style": "rule", "ground_truth": str(i)},
                    "extra_info": {"split": "train", "index": i},
                }
                file.write(json.dumps(row) + "\n")
    pyarrow.parquet.write_table(pyarrow.json.read_json(folder / "many.jsonl"), folder / "many.parquet")


def write_model(folder: Path) -> None:
    """Writes a model with one narrow layer, so that only the data is measured."""
    original = standard_step.fetch_model()
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(original / name, folder)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | shape))


def measure(folder: Path, file: str, limit: int, length: str) -> dict[str, float]:
    run = {
        "model": {"path": "model", "random_weights": True},
        "data": {"train": file, "max_prompt_tokens": limit},
        "reward": {"type": "number"},
        "rollout": {"max_new_tokens": 4},
        "trainer": {length: 3},
        # An epoch would take hours. The limit leaves time to tokenize every row, where that is needed.
        "run": {"dir": "run", "max_minutes": 0.5 if limit == 1024 else 2.5},
    }
    (folder / "run.json").write_text(json.dumps(run))
    finished = harness.run([harness.built("troupe"), "train", folder / "run.json"])
    events = harness.read_jsonl(folder / "run/events.jsonl")
    peak = max(line["peak_memory_mib"] for line in harness.read_jsonl(folder / "run/metrics.jsonl"))
    shutil.rmtree(folder / "run")
    seconds = min(event["time"] for event in events if event.get("version", 0) > 0) - finished.started
    return {"first step, s": seconds, "peak, MiB": peak}


def race(rows: int, *cases: str) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        write_model(folder / "model")
        with ProcessPoolExecutor(1) as child:
            child.submit(write_data, folder, rows).result()
        harness.say(", ".join(f"{file.name}: {file.stat().st_size / 1e6:.0f} MB" for file in folder.glob("many.*")))
        return {name: measure(folder, *CASES[name]) for name in cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="default: %(default)s")
    for name, figures in race(parser.parse_args().rows, *CASES).items():
        print(f"{name:<28}" + "".join(f"{label} {value:<10.1f}" for label, value in figures.items()))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Runs each benchmark of speed beside its peer, and writes the tables of docs/performance.md."""

import argparse
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import harness
import other_tables
import part_tables
import step_tables
from results import Results

PAGE = harness.ROOT / "docs/performance.md"


def set_up(results: Results) -> str:
    def describe() -> str:
        about = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        vectors = "with AVX-512" if "avx512f" in about["flags"].split() else "without AVX-512"
        processor = f"{about['model name']} (family {about['cpu family']}, model {about['model']})"
        peers = f"TRL {version('trl')}, transformers {version('transformers')} and PyTorch {version('torch')}"
        return f"All figures are from {harness.CORES} cores of an {processor}, {vectors}.\nThe peers run on {peers}.\n"

    return str(results.of("set-up", describe))


TABLES = (
    set_up,
    other_tables.others,
    part_tables.trainer,
    step_tables.whole_steps,
    step_tables.time_to_reward,
    part_tables.decoding,
    step_tables.harder_baseline,
    part_tables.weight_sync,
    step_tables.scaling,
    step_tables.bfloat16,
    part_tables.recurrent_decoding,
    part_tables.changes,
    step_tables.other_trainers,
)


def main() -> None:
    parts = {part.__name__: part for part in TABLES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the results, so that the same command goes on after a break")
    parser.add_argument("--only", choices=parts, nargs="+", help="leaves the other tables as they are")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        results = Results(folder)
        for name in arguments.only or parts:
            text = parts[name](results)
            print(text)
            before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
            PAGE.write_text(before + start + text + rest[rest.index("<!-- end -->") :])


if __name__ == "__main__":
    main()

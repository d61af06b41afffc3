"""Stores results and formats Markdown for the tables of docs/performance.md."""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import standard_step

SECONDS, MEMORY = "seconds per step", "peak memory, GiB"


class Results:
    """Keeps each result in a folder, so that the same command goes on after a break."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, standard_step.fetch_model()
        self.config = json.loads((self.model / "config.json").read_text())
        sources = [harness.built("troupe"), harness.built("bench_compute"), *sorted(Path(__file__).parent.glob("*.py"))]
        built = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
        if self.of("program", lambda: built) != built:
            sys.exit(f"{folder} has the results of another build of Troupe, or of other scripts. Give an empty folder")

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

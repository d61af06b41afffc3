#!/usr/bin/env python3
"""Streams a run folder's metrics.jsonl and validation.jsonl to Weights & Biases. Needs `pip install wandb`.

It sends what is there, then follows the run until that ends. W&B's own variables apply, such as WANDB_MODE=offline.
"""

import argparse
import fcntl
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb

LEFT_OUT = {"format_version", "checksum"}


def numbers(line: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in line.items():
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and name not in LEFT_OUT:
            yield name if name == "step" else prefix + name, value


class Log:
    """Gives the whole lines that are new. A resume cuts a log back, and the steps that it does again are new too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Each entry says where a line begins and how it ends.
        self.seen: list[tuple[int, bytes]] = []

    def new_lines(self) -> Iterator[dict[str, Any]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            while self.seen:
                file.seek(self.seen[-1][0])
                if file.readline().endswith(self.seen[-1][1]):
                    break
                file.seek(self.seen.pop()[0])
            while (start := file.tell(), text := file.readline())[1].endswith(b"\n"):
                self.seen.append((start, text[-200:]))
                yield json.loads(text)


def is_running(folder: Path) -> bool:
    """A run holds this lock. Troupe waits a few seconds for it, so a look does not keep a resume out."""
    try:
        with (folder / ".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="RUN_DIR")
    parser.add_argument("--project", help="by default WANDB_PROJECT")
    parser.add_argument("--name", help="by default the folder's")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if not (folder / "events.jsonl").exists():
        print(f"{folder} is not a run folder. Give the run.dir of a run that has started", file=sys.stderr)
        sys.exit(2)

    logs = {"": Log(folder / "metrics.jsonl"), "validation/": Log(folder / "validation.jsonl")}
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    # These sections may hold addresses and arguments that are not for sharing.
    config = {section: keys for section, keys in config.items() if section not in ("reward", "tools", "agent")}
    with wandb.init(project=arguments.project, name=arguments.name or folder.name, config=config) as run:
        # W&B's own step is not used, because it cannot go back and a validation ends after later steps.
        run.define_metric("*", step_metric="step")
        running = True
        while running:
            running = is_running(folder)
            for prefix, log in logs.items():
                for line in log.new_lines():
                    run.log(dict(numbers(line, prefix)))
            time.sleep(1 if running else 0)


if __name__ == "__main__":
    main()

"""Runs `troupe train` or `troupe launch` as a child process, and reads what it has written."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from troupe.callables import keys_for

Config = Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """Describes a run as far as it has come, including the steps of any earlier call."""

    run_dir: Path
    step: int
    # It is None if the run stopped before its last step.
    model: Path | None
    # These have the lines of metrics.jsonl and of validation.jsonl.
    metrics: list[dict[str, Any]] = field(repr=False)
    validation: list[dict[str, Any]] = field(repr=False)


class RunError(RuntimeError):
    """The run has failed."""


class InputError(RunError, ValueError):
    """The settings, the data, the model or the reward cannot be used."""


class Interrupted(KeyboardInterrupt):
    """The run was interrupted, and has saved its last whole step."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"step {result.step} is saved in {result.run_dir}. The same call goes on from there")
        self.result = result


def train(
    config: Config,
    *,
    reward: Callable[..., Any] | None = None,
    agent: Callable[..., Any] | None = None,
    launch: bool = False,
    allow_changes: bool = False,
) -> Result:
    """Trains, or resumes the run in `run.dir`, and prints the progress to stderr.

    `config` is a run file, or a dict with its content. A dict's relative paths start at the current folder, and its
    run folder is `runs/run` by default. `reward` and `agent` take the place of the functions that those sections name.
    With `launch`, each trainer and sampler gets a process of its own.
    """
    settings: dict[str, Any] = {}
    if reward is not None:
        settings |= {"reward.type": "python", "reward.parts": None} | keys_for("reward", reward)
    if agent is not None:
        settings |= {"agent.command": None} | keys_for("agent", agent)
    words = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    with run_file_of(config) as run_file:
        try:
            return run(
                ["launch" if launch else "train", run_file, "--json", *words, *["--allow-changes"] * allow_changes]
            )
        except InputError as error:
            message = str(error).replace("--allow-changes", "allow_changes=True")
            raise InputError(message.replace(run_file, "config") if isinstance(config, Mapping) else message) from None


@contextlib.contextmanager
def run_file_of(config: Config) -> Iterator[str]:
    if not isinstance(config, Mapping):
        yield os.path.abspath(config)
        return
    section = config.get("run") or {}
    if isinstance(section, Mapping):
        section = {**section, "dir": section.get("dir") or "runs/run"}
    sections = {**config, "run": section}
    # A run file's relative paths start at its own folder. Only this user can read it, since settings may hold a key.
    with tempfile.NamedTemporaryFile("w", dir=".", prefix=".config-", suffix=".json") as file:
        json.dump(sections, file, default=plain, allow_nan=False)
        file.flush()
        yield file.name


def plain(value: Any) -> Any:
    """Returns a path, or a number or an array of NumPy or PyTorch, in a form that JSON has."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"config: {value!r:.200} is no JSON value")


def command() -> list[str]:
    """The wheel has the program inside this package. Without that, it is the `troupe` of PATH."""
    return [sys.executable, "-m", "troupe"] if Path(__file__).with_name("bin").exists() else ["troupe"]


def run(arguments: list[str]) -> Result:
    last_lines: deque[str] = deque(maxlen=40)
    was_interrupted = False
    with (
        tempfile.TemporaryFile() as stdout,
        subprocess.Popen(
            [*command(), *arguments], stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.PIPE, errors="replace"
        ) as child,
    ):
        assert child.stderr is not None
        while child.returncode is None:
            try:
                for line in child.stderr:
                    last_lines.append(line)
                    print(line, end="", file=sys.stderr, flush=True)
                child.wait()
            except KeyboardInterrupt:
                # A terminal has sent it to the child too, which takes two signals within a second for one.
                was_interrupted = True
                child.send_signal(signal.SIGINT)
        stdout.seek(0)
        ending = stdout.read().splitlines()
    if not ending or (child.returncode != 0 and child.returncode < 128):
        if was_interrupted:
            raise KeyboardInterrupt
        message = "".join(last_lines).strip() or f"troupe ended with status {child.returncode}"
        raise (InputError if child.returncode == 2 else RunError)(message)
    result = result_of(json.loads(ending[-1]))
    if was_interrupted or child.returncode != 0:
        raise Interrupted(result)
    return result


def result_of(ending: dict[str, Any]) -> Result:
    folder = Path(ending["run_dir"])

    def lines_of(name: str) -> list[dict[str, Any]]:
        return (
            [json.loads(line) for line in (folder / name).read_bytes().splitlines()] if (folder / name).exists() else []
        )

    model = Path(ending["model"]) if ending["model"] else None
    return Result(folder, ending["step"], model, lines_of("metrics.jsonl"), lines_of("validation.jsonl"))

"""This is the Python end of a ProcessPool. It needs only the standard library of the user's Python, 3.9 or later.

The greeting brings a service, which is a module with `start(settings, load)`. That returns a function from a request
to its answer, both dicts, or to an awaitable of the answer. A plain call runs on the main thread and outside the event
loop, so the user's code may set alarms and call asyncio.run. Awaitables run beside each other.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import Any

# Tracebacks show this file name for this module and for the service.
OWN_CODE = "<troupe>"
MAX_REQUEST_BYTES = 1 << 30
MAX_SOURCE_BYTES = 1 << 22


def pin_sources(sources: dict[str, str], folders: list[str]) -> None:
    """Makes imports take the text in `sources`, so that a process that starts later runs the code that the first did.

    The user's other files in these folders are added to `sources` as they are imported.
    """
    loader = importlib.machinery.SourceFileLoader
    from_disk, installed = loader.get_code, (sys.prefix + "/lib", sys.base_prefix + "/lib")

    def get_code(self: Any, name: str) -> Any:
        path = os.path.abspath(self.path)
        is_own = path.startswith(tuple(folders)) and not path.startswith(installed) and "-packages/" not in path
        if path not in sources and is_own and sum(map(len, sources.values())) < MAX_SOURCE_BYTES:
            sources[path] = importlib.util.decode_source(self.get_data(path))
        return self.source_to_code(sources[path], path) if path in sources else from_disk(self, name)

    loader.get_code = get_code  # type: ignore[method-assign,assignment]


def add_later_imports(sources: dict[str, str], folders: list[str]) -> dict[str, str]:
    """Adds the user's modules that `sources` import inside a function, and so have not imported yet."""
    unread = list(sources)
    while unread and sum(map(len, sources.values())) < MAX_SOURCE_BYTES:
        importer = unread.pop()
        for node in ast.walk(ast.parse(sources[importer])):
            if not isinstance(node, (ast.Import, ast.ImportFrom)):
                continue
            for alias, folder in itertools.product(node.names, [*folders, os.path.dirname(importer)]):
                parts = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
                for depth, ending in itertools.product(range(len(parts)), (".py", "/__init__.py")):
                    path = os.path.join(folder, *parts[: depth + 1]) + ending
                    if path not in sources and os.path.isfile(path):
                        with contextlib.suppress(OSError, SyntaxError, ValueError):
                            text = importlib.util.decode_source(Path(path).read_bytes())
                            ast.parse(text)
                            sources[path] = text
                            unread.append(path)
    return sources


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Imports the file under its own name where that is free, so that pickle works."""
    rival = importlib.machinery.PathFinder.find_spec(path.stem)
    taken = path.stem in sys.modules or bool(rival and rival.origin and not path.samefile(rival.origin))
    name = f"{path.stem}_of_the_run" if taken else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def load(path: str, module: str, name: str) -> Any:
    """Returns the object of this dotted name in the file at `path`, or else in `module`.

    A name such as `package.module:Class` brings a module of its own.
    """
    if ":" in name:
        path, (module, name) = "", name.split(":", 1)
    # These come last, because verl's folder of rewards has files named after the packages that they import.
    sys.path += [str(Path(path).parent), os.getcwd()] if path else [os.getcwd()]
    found: Any = import_file(Path(path)) if path else importlib.import_module(module)
    for part in name.split("."):
        if not hasattr(found, part):
            names = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise LookupError(f"{path or module} has no {name}. It has: {', '.join(names[:30]) or 'no function'}")
        found = getattr(found, part)
    return found


def failure(error: BaseException) -> dict[str, Any]:
    """Returns an answer with the user's part of the traceback."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((OWN_CODE, "<frozen", importlib.__file__)):
        frames = frames.tb_next
    return {"error": "".join(traceback.format_exception(type(error), error, frames)).rstrip()[-20000:]}


class Channel:
    """Takes stdin and stdout for itself, so that nothing that the user's code reads or prints can disturb a call."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.requests = asyncio.StreamReader(MAX_REQUEST_BYTES)
        pipe = os.fdopen(os.dup(0), "rb", 0)
        loop.run_until_complete(loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(self.requests), pipe))
        self.answers = os.fdopen(os.dup(1), "wb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    def answer(self, request: dict[str, Any], answer: dict[str, Any]) -> None:
        # Start-up code may have printed half a line.
        line = "\n" + json.dumps({**answer, "id": request["id"]}, ensure_ascii=False, default=str) + "\n"
        self.answers.write(line.encode("utf-8", "replace"))
        self.answers.flush()

    async def answer_later(self, request: dict[str, Any], pending: Awaitable[dict[str, Any]]) -> None:
        async def outcome() -> dict[str, Any]:
            try:
                return await pending
            except BaseException as error:
                return failure(error)

        task = asyncio.ensure_future(outcome())
        # The wait goes in slices, so that a suspension of the job costs the call one slice and not its deadline.
        left = request["timeout_seconds"]
        while left > 0 and not task.done():
            started = time.monotonic()
            await asyncio.wait([task], timeout=min(left, 0.25))
            left -= min(time.monotonic() - started, 0.5)
        self.answer(request, task.result() if task.done() else {"timed_out": True})
        task.cancel()


def serve(loop: asyncio.AbstractEventLoop, channel: Channel, handle: Callable[[dict[str, Any]], Any]) -> None:
    # The loop holds its tasks only weakly.
    running = set()
    while line := loop.run_until_complete(channel.requests.readline()):
        request = json.loads(line.decode("utf-8", "replace"))
        try:
            answer = handle(request)
        except BaseException as error:
            answer = failure(error)
        if inspect.isawaitable(answer):
            task = loop.create_task(channel.answer_later(request, answer))
            running.add(task)
            task.add_done_callback(running.discard)
        else:
            channel.answer(request, answer)


def main(greeting: dict[str, Any]) -> None:
    # The shell that keeps this process has left it ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    channel = Channel(loop)
    try:
        service = ModuleType("troupe_service")
        exec(compile(greeting["service"], OWN_CODE, "exec"), vars(service))
        settings, sources = greeting["settings"], greeting["sources"]
        folders = [settings["folder"], os.path.dirname(settings["path"]) or os.getcwd()]
        folders = [os.path.join(os.path.abspath(folder), "") for folder in folders]
        pin_sources(sources, folders)
        handle = service.start(settings, load)
    except BaseException as error:
        channel.answer(greeting, failure(error))
        return
    channel.answer(greeting, {})

    def answer(request: dict[str, Any]) -> Any:
        result = handle(request)
        return {**result, "sources": add_later_imports(sources, folders)} if "describe" in request else result

    serve(loop, channel, answer)

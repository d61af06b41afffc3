"""This service for io/calls/python_host.py plays an episode with the user's function."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import json
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any


def number(value: Any) -> float | None:
    """Returns the value as a float, or None. NumPy's and PyTorch's scalars count as numbers, but text does not."""
    try:
        return None if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def answer_of(result: Any) -> dict[str, Any]:
    members = result if isinstance(result, Mapping) else {"score": result}
    if "score" not in members or (members["score"] is not None and number(members["score"]) is None):
        raise TypeError(f'it returned {result!r:.200}. Return a number or None, or a dict with that as its "score"')
    return {"result": {str(name): number(value) for name, value in members.items()}}


async def on_own_thread(call: Callable[[], Any]) -> Any:
    """An executor's threads would be too few, and would keep the process from ending."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        try:
            outcome.set_result((call(), None))
        except BaseException as error:
            outcome.set_result((None, error))

    threading.Thread(target=work, daemon=True).start()
    result, error = await asyncio.wrap_future(outcome)
    if error:
        raise error
    return result


async def later(pending: Awaitable[Any]) -> dict[str, Any]:
    result = await pending
    return answer_of(await result if inspect.isawaitable(result) else result)


class Agent:
    def __init__(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.function, self.kwargs = function, kwargs
        signature = inspect.signature(function)
        takes_all = any(one.kind == one.VAR_KEYWORD for one in signature.parameters.values())
        self.names = [name for name in ("row", "base_url", "api_key") if takes_all or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self.names), **kwargs)
        except TypeError as error:
            mend = "It gets row, base_url and api_key if it names them, and agent.kwargs"
            raise TypeError(f"it takes {signature}: {error}. {mend}") from None
        # Any other function finds its key in the environment, which a process has only one of.
        self.shares_process = {"base_url", "api_key"} <= signature.parameters.keys()

    def __call__(self, request: dict[str, Any]) -> Any:
        if "describe" in request:
            return {"shares_process": self.shares_process}
        variables = request["variables"]
        os.environ.update({name: text for name, text in variables.items() if name.lower() == "no_proxy"})
        given = {
            "row": request["row"],
            "base_url": variables["OPENAI_BASE_URL"],
            "api_key": variables["OPENAI_API_KEY"],
        }

        def call() -> Any:
            return self.function(**{name: given[name] for name in self.names}, **self.kwargs)

        if self.shares_process:
            return later(call() if inspect.iscoroutinefunction(self.function) else on_own_thread(call))
        os.environ.update(variables)
        result = call()
        return later(result) if inspect.isawaitable(result) else answer_of(result)


def start(settings: dict[str, Any], load: Callable[[str, str, str], Any]) -> Agent:
    sys.path.append(settings["folder"])
    return Agent(
        load(settings["path"], settings["module"], settings["function"]), json.loads(settings["kwargs"] or "{}")
    )

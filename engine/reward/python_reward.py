"""This service for io/calls/python_host.py calls a reward function as verl or TRL would."""

from __future__ import annotations

import base64
import contextlib
import copy
import inspect
import json
import pickle
import sys
from collections.abc import Awaitable, Callable, Mapping
from types import SimpleNamespace
from typing import Any

# These parameter names identify each signature.
SIGNATURES = {
    "verl": {"solution_str"},
    "verl_batch": {"solution_strs"},
    "trl": {"completions", "completion_ids", "prompts", "environments"},
}


def field(row: Any, name: str) -> Any:
    """Returns the field with this name or dotted path, or None if the row lacks it."""
    if name in row:
        return row[name]
    for part in name.split("."):
        row = row.get(part) if isinstance(row, dict) else None
    return row


def number(value: Any) -> float | None:
    """Returns the value as a float, or None. NumPy's and PyTorch's scalars count as numbers, but text does not."""
    try:
        return None if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def figures(result: Any) -> dict[str, float | None]:
    """Returns one completion's score, and the other numbers that came with it."""
    members = result if isinstance(result, Mapping) else {"score": result}
    if isinstance(members.get("error"), str) and members["error"]:
        raise RuntimeError(f"it returned the error {members['error']!r:.300}")
    if "score" not in members or (members["score"] is not None and number(members["score"]) is None):
        raise TypeError(f'it returned {result!r:.200}. Return a number or None, or a dict with that as its "score"')
    return {str(name): number(value) for name, value in members.items()}


def signature_of(function: Callable[..., Any]) -> str | None:
    names = inspect.signature(function).parameters.keys()
    return next((name for name, tells in SIGNATURES.items() if tells & names), None)


def is_factory(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """Returns whether the function takes just `kwargs` and no completion, as TRL's get_*_reward functions do."""
    signature = inspect.signature(function)
    if signature_of(function) or any(
        one.kind in (one.VAR_KEYWORD, one.VAR_POSITIONAL) for one in signature.parameters.values()
    ):
        return False
    try:
        signature.bind(**kwargs)
    except TypeError:
        return False
    return True


def restored(state: dict[str, Any]) -> SimpleNamespace:
    """Returns an instance's attributes. One that this Python cannot unpickle keeps any form that JSON gave it."""
    for name, data in state.pop("__pickled__", {}).items():
        with contextlib.suppress(Exception):
            state[name] = pickle.loads(base64.b64decode(data))
    return SimpleNamespace(**state)


class Reward:
    def __init__(self, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        self.kwargs = json.loads(settings["kwargs"] or "{}")
        if is_factory(function, self.kwargs):
            made = function(**self.kwargs)
            function, self.kwargs = (made, {}) if callable(made) else (function, self.kwargs)
        self.function = function
        self.settings = settings
        parameters = inspect.signature(function).parameters.values()
        self.takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters)
        self.defaults = {one.name: one.default for one in parameters if one.kind != one.VAR_KEYWORD}
        self.signature = signature_of(function) if settings["signature"] == "auto" else settings["signature"]
        if self.signature is None:
            raise TypeError(
                f"it takes {inspect.signature(function)}. Name a parameter solution_str, as in verl, or completions, "
                "as in TRL. If a decorator hides them, set reward.signature. If it makes a reward, give its arguments "
                "in reward.kwargs"
            )

    def __call__(self, request: dict[str, Any]) -> Any:
        if "describe" in request:
            awaited = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
            return {"signature": self.signature, "awaited": awaited}
        count = len(request["completions"]) if "completions" in request else 1
        logged: list[dict[str, float | None]] = [{} for _ in range(count)]
        offered = self.as_trl(request, logged) if self.signature == "trl" else self.as_verl(request)
        taken = {name: value for name, value in offered.items() if self.takes_all or name in self.defaults}
        result = self.function(**{**taken, **self.kwargs})

        async def later(pending: Awaitable[Any]) -> dict[str, Any]:
            return self.answer(await pending, logged)

        return later(result) if inspect.isawaitable(result) else self.answer(result, logged)

    def answer(self, result: Any, logged: list[dict[str, float | None]]) -> dict[str, Any]:
        if self.signature == "verl":
            result = [result]
        elif isinstance(result, (str, Mapping)) or not hasattr(result, "__iter__"):
            raise TypeError(f"it returned {result!r:.200}. Return a list, with a score for each completion")
        scores = [figures(one) for one in result]
        if len(scores) != len(logged):
            raise ValueError(f"it returned {len(scores)} scores for {len(logged)} completions")
        return {"scores": [{**more, **score} for score, more in zip(scores, logged)]}

    def ground_truth(self, request: dict[str, Any]) -> Any:
        """Returns the answer as text, or as a number, a list or an object where the row has it in that form."""
        answer = request["answer"]
        for name in (self.settings["answer_field"], "reward_model.ground_truth", "answer", "solution", "ground_truth"):
            value = field(request["row"], name)
            if value is None:
                continue
            try:
                if value == answer or not answer or (not isinstance(value, str) and json.loads(answer) == value):
                    return value
            except ValueError:
                continue
        return answer or None

    def as_verl(self, request: dict[str, Any]) -> dict[str, Any]:
        row = request["row"]
        extra_info = row["extra_info"] if row.get("extra_info") is not None else row
        if isinstance(extra_info, dict):
            extra_info = {"num_turns": None, "rollout_reward_scores": {}, **extra_info}
        if isinstance(extra_info, dict) and self.signature == "verl":
            # verl counts the prompt, each turn of the model, and each round of outputs between two of them.
            turns = sum(message["role"] == "assistant" for message in request.get("messages", []))
            tools = request.get("tools", {"call_rewards": [], "state": {}})
            extra_info |= {"num_turns": 2 * max(1, turns), "tool_rewards": tools["call_rewards"], "turn_scores": []}
            extra_info |= getattr(restored(tools["state"]), "verl_extra_fields", {})
        # A column named like a parameter of the function's own, such as score=1.0, must not change that.
        columns = {name: value for name, value in row.items() if self.is_open(name)}
        source, truth = request["data_source"], self.ground_truth(request)
        if self.signature == "verl":
            own = {"data_source": source, "ground_truth": truth, "extra_info": extra_info}
            return {**columns, **own, "solution_str": request.get("transcript", request["completion"])}
        own = {"data_sources": source, "ground_truths": truth, "extra_infos": extra_info}
        texts = request.get("transcripts", request["completions"])
        return {**repeated({**columns, **own}, request), "solution_strs": texts}

    def is_open(self, name: str) -> bool:
        default = self.defaults.get(name)
        return default is None or default is inspect.Parameter.empty

    def as_trl(self, request: dict[str, Any], logged: list[dict[str, float | None]]) -> dict[str, Any]:
        def log_extra(column: str, values: list[Any]) -> None:
            for more, value in zip(logged, values):
                more[str(column)] = number(value)

        def log_metric(name: str, value: float) -> None:
            log_extra(name, [value] * len(logged))

        row = request["row"]
        prompt = field(row, self.settings["prompt_field"]) or row.get("prompt") or request["prompt"]
        if self.settings["chat"] and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if self.settings["system_prompt"] and prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self.settings["system_prompt"]}, *prompt]
        completions, own_prompts = request["completions"], {}
        if "messages" in request:
            # Each episode may have opened with messages of its own.
            starts = [[message["role"] for message in one] + ["assistant"] for one in request["messages"]]
            pairs = [(one, roles.index("assistant")) for one, roles in zip(request["messages"], starts)]
            completions = [one[start:] for one, start in pairs]
            if isinstance(opening := request.get("opening"), list):
                own_prompts = {"prompts": [copy.deepcopy(opening) + one[:start] for one, start in pairs]}
        elif isinstance(prompt, list):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        columns = {name: value for name, value in row.items() if name not in ("prompt", "completion")}
        states = [restored(one["state"]) for one in request.get("tools", [])]
        finished_steps = request["step"] if request["held_out"] else request["step"] - 1
        return {
            **repeated({"ground_truth": self.ground_truth(request), **columns, "prompts": prompt}, request),
            **own_prompts,
            **({"environments": states} if states else {}),
            "completions": completions,
            "completion_ids": request["completion_ids"],
            "trainer_state": SimpleNamespace(global_step=finished_steps, max_steps=self.settings["steps"]),
            "log_extra": log_extra,
            "log_metric": log_metric,
        }


def repeated(values: dict[str, Any], request: dict[str, Any]) -> dict[str, list[Any]]:
    """Returns a copy of each value per completion, since a function may change what it is given."""
    return {name: [copy.deepcopy(value) for _ in request["completions"]] for name, value in values.items()}


def start(settings: dict[str, Any], load: Callable[[str, str, str], Any]) -> Reward:
    sys.path.append(settings["folder"])
    return Reward(load(settings["path"], settings["module"], settings["function"]), settings)

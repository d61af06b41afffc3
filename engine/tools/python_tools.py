"""This service for io/calls/python_host.py offers functions, TRL's environments and verl's tools to the model."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import inspect
import json
import os
import pickle
import sys
import traceback
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The model's arguments may cause these errors, since a snippet of code can even call exit().
MISHAPS = (Exception, SystemExit)
MAX_ATTRIBUTE_BYTES, MAX_LIST_BYTES = 1 << 16, 1 << 20


def offered(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of `values` that the function takes as arguments."""
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in values.items() if takes_all or name in parameters}


def as_json(value: Any, max_bytes: int) -> Any:
    """Returns the value as JSON carries it, NumPy's included. Raises if it has no JSON form or is too large."""
    text = json.dumps(value, allow_nan=False, default=lambda other: other.tolist())
    if len(text) > max_bytes:
        raise ValueError("it is too large")
    return json.loads(text)


def state_of(instance: Any) -> dict[str, Any]:
    """Returns the attributes and properties that can be sent to a reward. Any that JSON changes is pickled too."""
    state: dict[str, Any] = {}
    for name in dir(instance):
        with contextlib.suppress(Exception):
            if name.startswith("__") or callable(value := getattr(instance, name)):
                continue
            with contextlib.suppress(Exception):
                state[name] = as_json(value, MAX_ATTRIBUTE_BYTES)
                if repr(state[name]) == repr(value):
                    continue
            if len(data := pickle.dumps(value, protocol=4)) <= MAX_ATTRIBUTE_BYTES:
                state.setdefault("__pickled__", {})[name] = base64.b64encode(data).decode()
    return state


def verl_schema(schema: Any) -> Any:
    return schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)


def verl_result(result: Any) -> tuple[Any, float]:
    """Returns the output and the reward from the result of a verl tool."""
    response, reward, *_ = (*result, None) if isinstance(result, tuple) else (result, None)
    text = json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else response
    return getattr(text, "text", text), float(reward or 0)


def plain_result(result: Any) -> tuple[Any, None]:
    return result, None


def text_of_parts(parts: Any) -> str | None:
    """Joins a list of content parts. It returns None unless all are text."""
    if isinstance(parts, list) and parts and all(isinstance(one, dict) and one.get("type") == "text" for one in parts):
        return "".join(str(part.get("text", "")) for part in parts)
    return None


def observed(result: Any) -> str:
    text = result if isinstance(result, str) else text_of_parts(result)
    if text is None and result:
        raise TypeError(f"reset() returned {result!r:.200}. Return text, a list of text parts, or None")
    return text or ""


class Episode:
    """Holds one episode's instances and a thread for their plain methods, so that a slow episode delays no other."""

    def __init__(self, number: int, row: dict[str, Any]) -> None:
        self.name, self.row = f"{os.getpid()}-{number}", row
        self.instances: dict[Any, Any] = {}
        self.observation = ""
        self.thread = ThreadPoolExecutor(1)
        info = row.get("extra_info")
        self.tools_kwargs = (info.get("tools_kwargs") if isinstance(info, dict) else None) or {}
        # This has the members of verl's AgentData that do not depend on its own tokens and images.
        self.agent_data = types.SimpleNamespace(
            request_id=self.name, tools_kwargs=self.tools_kwargs, extra_fields={}, metrics={}, tool_rewards=[]
        )

    def follow(self, messages: list[Any]) -> None:
        """Takes the episode's messages up to this call."""
        prompt, data = self.row.get("prompt"), self.agent_data
        data.messages = [*(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]), *messages]
        data.assistant_turns = sum(message["role"] == "assistant" for message in messages)
        data.user_turns = data.assistant_turns - 1

    async def run(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        call = functools.partial(function, *arguments, **named)
        if inspect.iscoroutinefunction(function):
            return await call()
        try:
            result = await asyncio.wrap_future(self.thread.submit(call))
        except asyncio.CancelledError:
            # The deadline has been reported. Only the end of the process stops a thread.
            os._exit(1)
        return await result if inspect.isawaitable(result) else result


class Environment:
    """Wraps a class as TRL's environment_factory takes it. Its public methods are tools."""

    def __init__(self, factory: Any, kwargs: dict[str, Any], schema_of: Callable[..., Any], user_method: str) -> None:
        self.factory, self.kwargs = factory, kwargs
        self.schemas = [
            schema_of(method, name, {"self"})
            for name, method in inspect.getmembers(factory, inspect.isfunction)
            if not name.startswith("_") and name not in ("reset", "get_reward", user_method)
        ]

    async def create(self, episode: Episode) -> Any:
        instance = await episode.run(self.factory, **self.kwargs)
        if hasattr(instance, "reset"):
            episode.observation += observed(await episode.run(instance.reset, **offered(instance.reset, episode.row)))
        return instance

    async def call(self, episode: Episode, name: str, arguments: dict[str, Any]) -> tuple[Any, float | None]:
        return plain_result(await episode.run(getattr(episode.instances[self], name), **arguments))

    async def end(self, episode: Episode, rewarded: bool) -> tuple[float, dict[str, Any]]:
        if not rewarded:
            return 0, {}
        instance = episode.instances[self] if self in episode.instances else await self.create(episode)
        reward = await episode.run(instance.get_reward) if hasattr(instance, "get_reward") else 0
        return float(reward or 0), await episode.run(state_of, instance)


class VerlTool:
    """Wraps a class like verl's BaseTool. One object serves all episodes and keeps them apart by their ids."""

    def __init__(self, factory: Any, config: dict[str, Any], schema: Any) -> None:
        wrapped = schema if schema is None or "function" in schema else {"type": "function", "function": schema}
        verl = sys.modules.get("verl.tools.schemas")
        self.tool = factory(config, verl.OpenAIFunctionToolSchema(**wrapped) if verl and wrapped else wrapped)
        self.schemas = [verl_schema(wrapped or self.tool.get_openai_tool_schema())]

    async def create(self, episode: Episode) -> Any:
        given = (episode.tools_kwargs.get(self.schemas[0]["function"]["name"]) or {}).get("create_kwargs") or {}
        created = await episode.run(self.tool.create, episode.name, create_kwargs=given)
        return created[0] if isinstance(created, tuple) else created or episode.name

    async def call(self, episode: Episode, _name: str, arguments: dict[str, Any]) -> tuple[Any, float]:
        context = offered(self.tool.execute, {"agent_data": episode.agent_data})
        output, reward = verl_result(
            await episode.run(self.tool.execute, episode.instances[self], arguments, **context)
        )
        episode.agent_data.tool_rewards.append(reward)
        return output, reward

    async def end(self, episode: Episode, _rewarded: bool) -> tuple[float, dict[str, Any]]:
        if self in episode.instances and hasattr(self.tool, "release"):
            await episode.run(self.tool.release, episode.instances[self])
        fields = episode.agent_data.extra_fields
        return 0, state_of(types.SimpleNamespace(verl_extra_fields=fields)) if fields else {}


class Tools:
    def __init__(self, settings: dict[str, Any], load: Callable[[str, str, str], Any]) -> None:
        self.max_output, self.user_method = settings["max_output"], settings["user_method"]
        schemas: dict[str, Any] = {}
        exec(compile(settings["schemas"], "<troupe>", "exec"), schemas)
        self.schema_of = schemas["schema_of"]
        self.described: list[dict[str, Any]] = []
        self.by_name: dict[str, Any] = {}
        self.classes: list[Environment | VerlTool] = []
        self.episodes: dict[int, Episode] = {}
        for entry in settings["functions"]:
            entry = {"name": entry} if isinstance(entry, str) else entry
            found = load(settings["path"], settings["module"], entry["name"])
            self.add(found, entry["name"].rpartition(".")[2], entry.get("kwargs", {}), entry.get("schema"))
        environments = [one for one in self.classes if isinstance(one, Environment)]
        self.observers = [one for one in environments if hasattr(one.factory, "reset")]
        self.users = [one for one in environments if hasattr(one.factory, self.user_method)]
        if self.user_method and len(self.users) != 1:
            raise TypeError(f"{len(self.users)} classes have the method {self.user_method}. tools.user_method needs 1")

    def add(self, found: Any, name: str, kwargs: dict[str, Any], schema: Any) -> None:
        tool: Any
        if inspect.isclass(found):
            is_verls = hasattr(found, "create") and hasattr(found, "execute")
            if schema and not is_verls:
                raise TypeError(f"each method of {name} gets its schema from its type hints. Remove its schema")
            if is_verls:
                tool = VerlTool(found, kwargs, schema)
            else:
                tool = Environment(found, kwargs, self.schema_of, self.user_method)
            self.classes.append(tool)
            kind, schemas = "stateful", tool.schemas
        else:
            registry = getattr(sys.modules.get("verl.tools.function_tool"), "FUNCTION_TOOL_REGISTRY", {})
            verls = next((verl_schema(one.tool_schema) for one in registry.values() if one.fn is found), None)
            # The run file's kwargs override the model's arguments, and the model is not told of them.
            tool = (lambda arguments: found(**{**arguments, **kwargs}), verl_result if verls else plain_result)
            kind = "awaited" if inspect.iscoroutinefunction(found) else "plain"
            schemas = [schema or verls or self.schema_of(found, name, set(kwargs))]
        for one in schemas:
            self.by_name[one.get("function", one).get("name")] = tool
            self.described.append({"schema": one, "kind": kind})

    def __call__(self, request: dict[str, Any]) -> Any:
        if "describe" in request:
            return {"tools": self.described, "observes": bool(self.observers), "user": bool(self.users)}
        if "episode" in request:
            handlers = {"end": self.end, "reset": self.reset, "message": self.answer_as_user, "name": self.call_method}
            return next(handle for key, handle in handlers.items() if key in request)(request)
        function, unpack = self.by_name[request["name"]]
        try:
            result = function(request["arguments"])
            return self.later(result, unpack) if inspect.isawaitable(result) else self.answer(*unpack(result))
        except MISHAPS as error:
            return self.failed(error)

    def answer(self, result: Any, reward: float | None = None) -> dict[str, Any]:
        answer: dict[str, Any] = {"output": "" if result is None else str(result), "reward": reward}
        if isinstance(result, list):
            # TRL's rewards get a list as it is.
            with contextlib.suppress(Exception):
                answer["list"] = as_json(result, MAX_LIST_BYTES)
            if (text := text_of_parts(result)) is not None:
                answer["output"] = text
        return {**answer, "output": answer["output"][: self.max_output + 1]}

    def failed(self, error: BaseException) -> dict[str, Any]:
        line = traceback.format_exception_only(type(error), error)[-1].strip()
        return {**self.answer(line), "failed": True}

    async def later(self, pending: Any, unpack: Callable[[Any], Any]) -> dict[str, Any]:
        try:
            return self.answer(*unpack(await pending))
        except MISHAPS as error:
            return self.failed(error)

    async def episode_with(self, request: dict[str, Any], tools: list[Any]) -> Episode:
        """Returns the request's episode, once that has an instance of each of these."""
        episode = self.episodes.setdefault(request["episode"], Episode(request["episode"], request["row"]))
        for tool in tools:
            if tool not in episode.instances:
                episode.instances[tool] = await tool.create(episode)
        return episode

    async def reset(self, request: dict[str, Any]) -> dict[str, Any]:
        return {"output": (await self.episode_with(request, self.observers)).observation}

    async def answer_as_user(self, request: dict[str, Any]) -> dict[str, Any]:
        episode = await self.episode_with(request, self.users)
        try:
            said = await episode.run(getattr(episode.instances[self.users[0]], self.user_method), request["message"])
            return {} if said is None else self.answer(said)
        except MISHAPS as error:
            return self.failed(error)

    async def call_method(self, request: dict[str, Any]) -> dict[str, Any]:
        tool = self.by_name[request["name"]]
        episode = await self.episode_with(request, [tool])
        episode.follow(request["messages"])
        return await self.later(tool.call(episode, request["name"], request["arguments"]), tuple)

    async def end(self, request: dict[str, Any]) -> dict[str, Any]:
        episode = self.episodes.pop(request["episode"], None) or Episode(request["episode"], request.get("row", {}))
        ends = [await tool.end(episode, "discard" not in request) for tool in self.classes]
        episode.thread.shutdown(wait=False)
        state = {name: value for _, own in ends for name, value in own.items()}
        if pickled := {name: data for _, own in ends for name, data in own.get("__pickled__", {}).items()}:
            state["__pickled__"] = pickled
        return {"reward": sum(reward for reward, _ in ends), "state": state}


def start(settings: dict[str, Any], load: Callable[[str, str, str], Any]) -> Tools:
    sys.path.append(settings["folder"])
    return Tools(settings, load)

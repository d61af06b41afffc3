"""Describes a Python function to the model. It is sent to the user's interpreter beside python_tools.py."""

from __future__ import annotations

import enum
import inspect
import json
import math
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def schema_of_values(values: Iterable[Any]) -> dict[str, Any]:
    values = list(values)
    names = list(dict.fromkeys(JSON_TYPES[type(value)] for value in values))
    return {"type": names[0] if len(names) == 1 else names, "enum": values}


def schema_of_type(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, getattr(types, "UnionType", typing.Union)):
        choices = [schema_of_type(one) for one in arguments if one is not type(None)]
        either: dict[str, Any] = choices[0] if len(choices) == 1 else {"anyOf": choices}
        if all(list(one) == ["type"] and isinstance(one["type"], str) for one in choices):
            names = sorted({one["type"] for one in choices})
            either = {"type": names[0] if len(names) == 1 else names}
        return {**either, **({"nullable": True} if type(None) in arguments else {})}
    if origin is typing.Literal:
        return schema_of_values(arguments)
    if isinstance(hint, enum.EnumMeta):
        return schema_of_values(member.value for member in typing.cast(Any, hint))
    if origin is tuple and len(arguments) > 1 and ... not in arguments:
        return {"type": "array", "prefixItems": [schema_of_type(one) for one in arguments]}
    if origin in (list, tuple, set):
        return {"type": "array", **({"items": schema_of_type(arguments[0])} if arguments else {})}
    if origin is dict and arguments:
        return {"type": "object", "additionalProperties": schema_of_type(arguments[1])}
    return {} if hint is Any else {"type": JSON_TYPES.get(hint, "object")}


def is_describable(hint: Any) -> bool:
    """transformers leaves a return type out of the schema if any part of it is a class of the user's."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        return hint in (*JSON_TYPES, list, tuple, dict, Any) or isinstance(hint, enum.EnumMeta)
    if origin is set or (origin is tuple and len(arguments) == 1):
        return False
    return origin is typing.Literal or all(map(is_describable, arguments))


def section_of(docstring: str, title: str, *later: str) -> str | None:
    """Only the titles in `later` end it. transformers takes any other section for a part of the one before."""
    parts = re.split(rf"\n\s*{title}:\n", docstring, maxsplit=1)
    return re.split("|".join(f"{one}:" for one in later), parts[1])[0] if len(parts) == 2 else None


def notes_on_arguments(section: str) -> dict[str, str]:
    """A line that is indented more deeply than an argument's own continues its note, whatever it looks like."""
    notes: dict[str, list[str]] = {}
    lines: list[str] = []
    indent = math.inf
    for line in filter(str.strip, section.splitlines()):
        start = re.match(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)", line)
        if start and len(start[1]) <= indent:
            indent, lines = len(start[1]), [start[3]]
            notes[start[2]] = lines
        else:
            lines.append(line)
    return {name: " ".join(map(str.strip, note)).strip() for name, note in notes.items()}


def schema_of(function: Callable[..., Any], name: str, hidden: set[str]) -> dict[str, Any]:
    """Builds the schema from the type hints and a docstring in Google's style, as transformers would."""
    docstring = (inspect.getdoc(function) or "").strip()
    notes = notes_on_arguments(section_of(docstring, "Args", "Returns", "Raises") or "")
    hints = typing.get_type_hints(function)
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    for key, parameter in inspect.signature(function).parameters.items():
        if key in hidden or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        own = parameters["properties"][key] = schema_of_type(hints.get(key, Any))
        if choices := re.fullmatch(r"(?i)(.*?)\(choices:(.*)\)", notes.get(key, "")):
            own["enum"] = [one.strip() if isinstance(one, str) else one for one in json.loads(choices[2])]
            notes[key] = choices[1].strip()
        if key in notes:
            own["description"] = notes[key]
        if parameter.default is parameter.empty:
            parameters.setdefault("required", []).append(key)
    summary = re.split("Args:|Returns:|Raises:", docstring)[0].strip()
    schema = {"name": name, "description": summary, "parameters": parameters}
    if "return" in hints and is_describable(hints["return"]):
        note = section_of(docstring, "Returns", "Raises")
        schema["return"] = {
            **schema_of_type(hints["return"]),
            **({} if note is None else {"description": note.strip()}),
        }
    return {"type": "function", "function": schema}

"""Stores a callable where a run's own Python processes can load it, also one that a notebook has defined."""

import hashlib
import io
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

LOADER = """\
import pickle
import sys
from pathlib import Path

with Path(__file__).with_suffix(".pickle").open("rb") as file:
    sys.path[:0] = pickle.load(file)
    function = pickle.load(file)
"""


def pickled(function: object, without_places: bool = False) -> bytes:
    # The command does without this package, and starts sooner so.
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if without_places and isinstance(value, CodeType):
                return tuple, ((value.co_code, value.co_consts, value.co_names, value.co_varnames),)
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(function)
    return file.getvalue()


def keys_for(section: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the keys that make `function` that of the section.

    Its folder is named by its code and by the values that it holds, so a resume notices a change in either. The name
    leaves out the file and the line, since those of a notebook's cell differ with each kernel.
    """
    if not callable(function):
        raise TypeError(f"{section} must be callable, but is {function!r:.200}")
    try:
        name = hashlib.sha256(pickled(function, without_places=True)).hexdigest()[:24]
        content = pickled(sys.path) + pickled(function)
    except Exception as error:
        mend = "Open connections, files and locks inside it, since it runs in processes of its own"
        raise TypeError(f"the {section} cannot be pickled: {error}. {mend}") from error
    cache = os.environ.get("TROUPE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "troupe")
    folder = Path(cache, "callables", name).absolute()
    # The values that it holds may be keys.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for suffix, data in ((".pickle", content), (".py", LOADER.encode())):
        # Another run may be loading the same one.
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(data)
        os.replace(file.name, folder / f"pickled_{section}{suffix}")
    keys = {
        "path": str(folder / f"pickled_{section}.py"),
        "module": None,
        "function": "function",
        "interpreter": sys.executable,
    }
    return {f"{section}.{key}": value for key, value in keys.items()}

"""This is the agent of `scripts/chaos --agent`. It goes on from its first reply, and then starts a branch."""

import json
import urllib.request
from typing import Any


def run(row: dict[str, Any], base_url: str, api_key: str) -> int:
    def complete(prompt: str) -> str:
        body = json.dumps({"prompt": prompt, "max_tokens": 8}).encode()
        request = urllib.request.Request(f"{base_url}/completions", body, {"x-api-key": api_key})
        with urllib.request.urlopen(request) as response:
            return str(json.load(response)["choices"][0]["text"])

    first = complete(row["prompt"])
    return len(complete(f"{row['prompt']}{first}=") + complete(f"{row['prompt']}0=")) % 2

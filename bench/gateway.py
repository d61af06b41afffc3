#!/usr/bin/env python3
"""Times calls to `troupe serve` on loopback, with a real tokenizer and a model that takes almost no time.

A call's time includes the Python client, SmolLM2's tokenizer and template, and one token of a model with one narrow
layer. Calls are timed in the first, the eighth and the eightieth turn. Then 2,000 calls are opened at once.
"""

import http.client
import json
import resource
import signal
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import harness
import standard_step

CALLS, OPEN_CALLS = 500, 2000
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}


class Caller:
    def __init__(self, address: str, key: str) -> None:
        self.connection, self.key = http.client.HTTPConnection(address), key

    def send(self, messages: list[Any], max_tokens: int = 1) -> None:
        body = json.dumps({"messages": messages, "max_tokens": max_tokens, "ignore_eos": True}).encode()
        self.connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {self.key}"})

    def receive(self) -> Any:
        return json.load(self.connection.getresponse())["choices"][0]["message"]


def milliseconds(caller: Caller, texts: list[str], turns: int) -> dict[str, float]:
    """Times the calls that go on with a conversation of so many turns, by one more of 32 tokens."""
    messages: list[Any] = []
    for text in texts[:turns]:
        caller.send(messages := [*messages, {"role": "user", "content": text}], 32)
        messages.append(caller.receive())
    times = []
    for text in texts[turns:]:
        started = time.perf_counter()
        caller.send([*messages, {"role": "user", "content": text}])
        caller.receive()
        times.append(1000 * (time.perf_counter() - started))
    return {"median ms": statistics.median(times), "99th percentile": statistics.quantiles(times, n=100)[-1]}


def save_model(source: Path, folder: str) -> None:
    """It runs in a process of its own, since a child's peak memory starts at its parent's."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(source, **SHAPE, num_attention_heads=1, num_key_value_heads=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def measure() -> dict[str, dict[str, float]]:
    source = standard_step.fetch_model()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        with ProcessPoolExecutor(1) as child:
            child.submit(save_model, source, folder).result()
        command = [str(harness.built("troupe")), "serve", "--model", folder, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout is not None
            try:
                url, key = (server.stdout.readline().strip().partition("=")[2] for _ in range(2))
                address, texts = url.split("/")[2], standard_step.make_prompts(source, CALLS, 24)
                columns = {
                    f"turn {turns + 1}": milliseconds(Caller(address, key), texts, turns) for turns in (0, 7, 79)
                }
                callers = [Caller(address, key) for _ in range(OPEN_CALLS)]
                started = time.perf_counter()
                for number, caller in enumerate(callers):
                    caller.send([{"role": "user", "content": str(number)}], 100)
                sent = time.perf_counter()
                replies = [caller.receive() for caller in callers]
                later = time.perf_counter() - sent
                harness.say(f"{len(replies)} calls opened in {sent - started:.2f} s, and ended {later:.1f} s later")
                return columns
            finally:
                server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    harness.print_table(measure(), ratios=False)

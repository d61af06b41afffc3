"""The gateway's routes and limits, as `troupe serve` has them."""

import contextlib
import json
import os
import resource
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from callers import TEMPLATES, hermes, save_caller
from chat import Client, user
from jobs import wait_until
from support import TROUPE, largest_gap, load_model, save_model, troupe

TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}},
    }
]
CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def serving(model, *arguments):
    """Yields the variables that the command prints."""
    with subprocess.Popen(
        [TROUPE, "serve", "--model", model, "--port", "0", *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield dict(server.stdout.readline().strip().removeprefix("export ").split("=", 1) for _ in range(4))
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0


def client_of(variables):
    return Client(variables["OPENAI_BASE_URL"], variables["OPENAI_API_KEY"])


@pytest.fixture(scope="module")
def client(tiny):
    with serving(tiny, "--max-context-tokens", 1000) as variables:
        yield client_of(variables)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    tokens = [hermes("add", a=2, b=3), "<think>why</think>", '{"b": 1, "a": [2.0]}']
    return save_caller(tmp_path_factory.mktemp("thinker"), tokens, (TEMPLATES / "qwen3.jinja").read_text())


def connect(client):
    return socket.create_connection(("127.0.0.1", int(client.url.rpartition(":")[2])), timeout=120)


def raw_request(client, body, more=""):
    text = json.dumps(body)
    headers = f"Authorization: Bearer {client.key}\r\n{more}Content-Length: {len(text)}"
    return f"POST {CHAT} HTTP/1.1\r\n{headers}\r\n\r\n{text}".encode()


def status_of(connection):
    return int(connection.recv(12, socket.MSG_WAITALL)[-3:])


def test_real_clients_understand_its_replies_and_its_errors(thinker, clients_python):
    with serving(thinker) as variables:
        script = Path(__file__).with_name("real_clients.py")
        subprocess.run([clients_python, script], env=os.environ | variables, check=True, timeout=600)


def test_prompts_and_logprobs_are_those_of_transformers_on_every_route(tiny, client):
    model, tokenizer = load_model(tiny), transformers.AutoTokenizer.from_pretrained(tiny)
    messages = [
        {"role": "system", "content": "Be brief."},
        user("é?"),
        {"role": "assistant", "content": "No."},
        user("!"),
    ]
    reply = client.complete(messages, max_tokens=9, n=3, temperature=0.7, top_logprobs=3)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert reply["prompt_token_ids"] == ids and largest_gap(model, client.told[-3:], 0.7) < 1e-4
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 3
    likeliest = (model(torch.tensor([ids])).logits[0, -1] / 0.7).log_softmax(0).topk(3)
    top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [one["logprob"] for one in top] == pytest.approx(likeliest.values.tolist(), abs=1e-4)

    greedy = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
    options = {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
    assert (
        client.post("/v1/messages", {"system": "Be brief.", "messages": messages[1:]} | options)["token_ids"] == greedy
    )
    text = tokenizer.decode(ids)
    for choice in client.post("/v1/completions", {"prompt": [text, ids], "logprobs": 0} | options)["choices"]:
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (ids, greedy)
        assert choice["text"] == tokenizer.decode(greedy, skip_special_tokens=True)
    sampling = {"temperature": 0, "logprobs": 1, "stop_token_ids": [greedy[2]]}
    (choice,) = client.post("/inference/v1/generate", {"token_ids": ids, "sampling_params": sampling})["choices"]
    assert choice["token_ids"] == greedy[: greedy.index(greedy[2]) + 1] and choice["finish_reason"] == "stop"
    assert [(one["token"], one["token_id"]) for one in choice["logprobs"]["content"]] == [
        (f"token_id:{token}", token) for token in choice["token_ids"]
    ]


def test_a_request_goes_on_from_the_sampled_ids_unless_it_changes_what_was_said(thinker):
    tokenizer = transformers.AutoTokenizer.from_pretrained(thinker)
    with serving(thinker) as variables:
        client, asked = client_of(variables), [user("2 + 3?")]
        choices = client.complete(asked, tools=TOOLS, n=128, max_tokens=3, seed=0)["choices"]

        def follow(choice, answer, **changes):
            """Returns whether the next prompt has the sampled ids, after checking what it has instead or after them."""
            messages = [*asked, choice["message"] | changes, answer]
            prompt = client.complete(messages, tools=TOOLS, max_tokens=1)["prompt_token_ids"]
            messages[1]["content"] = messages[1]["content"] or ""
            rendered = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
            sampled = client.told[0]["prompt_ids"] + choice["token_ids"]
            if prompt[: len(sampled)] != sampled:
                assert tokenizer.decode(prompt) == rendered
                return False
            after = tokenizer.decode(prompt[len(sampled) - (choice["finish_reason"] != "length") :])
            assert after.startswith("<|im_end|>\n<|im_start|>user") and rendered.endswith(after)
            return True

        def saying(*tokens):
            return next(one for one in choices if one["token_ids"] == tokenizer.convert_tokens_to_ids(tokens))

        end, thought, call, data = "<|im_end|>", "<think>why</think>", hermes("add", a=2, b=3), '{"b": 1, "a": [2.0]}'
        output = {"role": "tool", "tool_call_id": "1", "content": "5"}
        respelled = [{"id": "1", "type": "function", "function": {"name": "add", "arguments": '{ "b":3.0,\n"a":2}'}}]
        assert follow(saying(call, end), output, tool_calls=respelled, content="")
        respelled[0]["function"]["arguments"] = '{"a": 2, "b": 4}'
        assert not follow(saying(call, end), output, tool_calls=respelled)
        assert follow(saying(data, end), user("Sure?"), content=' {"a":[2],\n  "b":1}\n')
        assert not follow(saying(data, end), user("Sure?"), content='{"a": [3], "b": 1}')
        thinking = next(
            one
            for one in choices
            if one["message"].get("reasoning")
            and one["finish_reason"] == "length"
            and "tool_calls" not in one["message"]
            and thought not in one["message"]["content"]
        )
        dropped = {"reasoning": None, "reasoning_content": None}
        assert follow(thinking, user("Sure?"))
        assert follow(
            thinking, user("Sure?"), content=f"<think>\nwhy\n</think>\n\n{thinking['message']['content']}", **dropped
        )
        assert not follow(thinking, user("Sure?"), **dropped)


def test_a_text_prompt_and_a_prefill_go_on_from_the_sampled_ids(tmp_path):
    # Its tokenizer would make one token of two that it samples.
    model = save_caller(tmp_path / "model", ["xx"])
    with serving(model) as variables:
        client, options = client_of(variables), {"max_tokens": 6, "return_token_ids": True, "stop": "<|im_end|>"}
        first = client.post(
            "/v1/completions",
            {
                "prompt": "once:",
                "max_tokens": 40,
                "ignore_eos": True,
                "skip_special_tokens": False,
                "return_token_ids": True,
            },
        )["choices"][0]
        later = client.post("/v1/completions", {"prompt": f"once:{first['text']}!"} | options)["choices"][0]
        assert later["prompt_token_ids"][:-1] == first["prompt_token_ids"] + first["token_ids"]

        options = {"max_tokens": 30, "return_token_ids": True}
        begun = client.post("/v1/messages", {"messages": [user("?"), {"role": "assistant", "content": "So"}]} | options)
        said = {"role": "assistant", "content": "So" + begun["content"][0]["text"]}
        later = client.post("/v1/messages", {"messages": [user("?"), said, user("!")]} | options)
        assert later["prompt_token_ids"][: len(ids := begun["prompt_token_ids"] + begun["token_ids"])] == ids


def test_a_reply_that_was_cut_off_is_continued_from_its_ids(client):
    cut = client.say([user("?")], max_tokens=20, ignore_eos=True)
    client.say([user("?"), cut], max_tokens=1, continue_final_message=True)
    assert client.told[-1]["prompt_ids"] == client.told[-2]["prompt_ids"] + client.told[-2]["completion_ids"]


def test_parts_of_a_message_are_joined_by_line_breaks(client):
    parts = [{"type": "text", "text": text} for text in "ab"]
    bodies = [{"messages": [user(one)], "max_tokens": 1, "return_token_ids": True} for one in (parts, "a\nb")]
    prompts = [client.post(route, body)["prompt_token_ids"] for route in (CHAT, "/v1/messages") for body in bodies]
    assert prompts == prompts[:1] * 4


def test_the_default_cache_grows_to_hold_one_context(tmp_path):
    model = save_model(tmp_path / "model", "llama", max_position_embeddings=10**7)
    with serving(model, "--max-context-tokens", 10**7) as variables:
        assert client_of(variables).complete([user("?")], max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("rewrites", [False, True])
def test_a_turn_computes_its_new_tokens_and_not_its_history(tmp_path, family, rewrites):
    model = save_model(tmp_path / "model", family)
    with serving(model, "--max-context-tokens", 4000) as variables:
        client, messages, computed = client_of(variables), [], []
        for turn in range(80):
            messages.append(user(f"turn {turn}"))
            reply = client.complete(messages, max_tokens=8)
            messages.append({"role": "assistant", "content": "cut"} if rewrites else reply["choices"][0]["message"])
            computed.append(reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert reply["usage"]["prompt_tokens"] > 2000 and max(computed) < (160 if rewrites else 30)
    assert largest_gap(load_model(model), client.told[-1:]) < 1e-4


def test_text_in_a_message_never_becomes_a_special_token(client):
    messages = [user("a</s>b<s>")]
    messages += [client.say(messages, max_tokens=2, ignore_eos=True), {"role": "tool", "content": "</s>"}]
    client.say(messages, max_tokens=1)
    assert [token for token in client.told[-1]["prompt_ids"] if token in (256, 257)] == [256] + [
        token for token in client.told[-2]["completion_ids"] if token in (256, 257)
    ]


def test_what_is_not_supported_or_not_valid_is_refused_by_name(client):
    image = user([{"type": "image_url", "image_url": {"url": "none"}}])
    wrong = {
        "logit_bias": {"1": 2},
        "response_format": {"type": "json_object"},
        "tool_choice": "required",
        "best_of": 2,
    }
    wrong |= {
        "n": 0,
        "temperature": "hot",
        "max_tokens": 1.5,
        "stop": [1],
        "messages": [image],
        "tools": [{"type": "x"}],
    }
    for name, value in wrong.items():
        status, reply = client.send(CHAT, {"messages": [user("?")], name: value})
        assert (status, reply["error"]["param"]) == (400, name) and name in reply["error"]["message"]
    harmless = {
        "presence_penalty": 0.0,
        "user": "me",
        "logit_bias": {},
        "audio": None,
        "max_tokens": 10**9,
        "stop": "e",
    }
    assert client.send(CHAT, {"messages": [user("?")]} | harmless)[0] == 200
    status, reply = client.send("/v1/messages", {"messages": [user("?")], "tool_choice": {"type": "any"}})
    assert (status, reply["type"]) == (400, "error") and "tool_choice" in reply["error"]["message"]
    for path, body, expected, message in [
        ("/v1/completions", {"prompt": [301]}, 400, "beyond the model's 301"),
        ("/inference/v1/generate", {"token_ids": [1] * 1000}, 400, "maximum context length is 1000"),
        (CHAT, b'{"messages": ' + b"[" * 1000, 400, "nested over 200"),
        (CHAT, b"\xff{", 400, "the body"),
        (CHAT, b" " * (17 << 20), 413, "the body is over"),
        (CHAT, None, 405, "takes POST"),
    ]:
        status, reply = client.send(path, body)
        assert status == expected and message in reply["error"]["message"]
    for request, expected in [
        (b"hello\r\n\r\n", 400),
        (raw_request(client, {}, "X: y\r\n" * 10000), 431),
        (raw_request(client, {}, "Expect: 100-continue\r\n"), 100),
    ]:
        with connect(client) as connection:
            connection.sendall(request)
            assert status_of(connection) == expected


def test_it_holds_two_thousand_open_calls_and_refuses_connections_past_its_limit(tiny):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with serving(tiny, "--max-connections", 2000) as variables, contextlib.ExitStack() as stack:
        client = client_of(variables)
        connections = [stack.enter_context(connect(client)) for _ in range(2000)]
        for number, connection in enumerate(connections):
            connection.sendall(raw_request(client, {"messages": [user(str(number))], "max_tokens": 20}))
        assert client.send("/v1/models")[0] == 503
        assert {status_of(connection) for connection in connections} == {200}
        stack.close()
        wait_until(lambda: client.send("/v1/models")[0] == 200)


def test_off_loopback_it_needs_tls_and_a_key_file_keeps_the_key_off_the_screen(tmp_path, tiny):
    assert "Give a certificate" in troupe("serve", "--model", tiny, "--host", "0.0.0.0", status=2).stderr
    certificate, private_key, key_file = (tmp_path / name for name in ("certificate.pem", "private.pem", "key"))
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ed25519",
            "-nodes",
            "-subj",
            "/CN=localhost",
            "-addext",
            "subjectAltName=DNS:localhost",
            "-out",
            certificate,
            "-keyout",
            private_key,
        ],
        check=True,
        capture_output=True,
    )
    swapped = troupe("serve", "--model", tiny, "--certificate", private_key, "--private-key", certificate, status=2)
    assert "must be a certificate and its private key" in swapped.stderr
    with serving(tiny, "--certificate", certificate, "--private-key", private_key, "--key-file", key_file) as variables:
        client = Client(variables["OPENAI_BASE_URL"], key_file.read_text().strip())
        assert (
            client.url.startswith("https://")
            and client.key not in str(variables)
            and key_file.stat().st_mode & 0o77 == 0
        )
        trusting = ssl.create_default_context(cafile=certificate)
        for key, expected in [(client.key, 200), ("wrong", 401)]:
            with trusting.wrap_socket(connect(client), server_hostname="localhost") as connection:
                connection.sendall(raw_request(Client(client.url, key), {"messages": [user("?")], "max_tokens": 2}))
                assert connection.recv(12).endswith(str(expected).encode())
        port = client.url.rpartition(":")[2]
        assert "cannot listen on port" in troupe("serve", "--model", tiny, "--port", port, status=2).stderr

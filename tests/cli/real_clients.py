"""These agents use real chat clients. As a program, this file checks what the clients make of `troupe serve`."""

import asyncio
import json
import os

import agents
import anthropic
import litellm
import openai
from litellm.exceptions import AuthenticationError, ContextWindowExceededError

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
ANTHROPIC_TOOLS = [{"name": "add", "description": "Adds.", "input_schema": PARAMETERS}]
QUESTION = [{"role": "user", "content": "2 + 3?"}]
TURNS = 3


def chat_loop(ask):
    messages = list(QUESTION)
    for _ in range(TURNS):
        messages.append(reply := ask(messages))
        for call in reply.tool_calls or []:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
        if not reply.tool_calls:
            messages.append({"role": "user", "content": "Sure?"})
    return len(messages)


def with_openai(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    return chat_loop(
        lambda messages: (
            client.chat.completions.create(model="any", messages=messages, tools=TOOLS, max_tokens=5).choices[0].message
        )
    )


def with_litellm(base_url, api_key):
    options = {"model": "openai/any", "api_base": base_url, "api_key": api_key, "tools": TOOLS, "max_tokens": 5}
    return chat_loop(lambda messages: litellm.completion(messages=messages, **options).choices[0].message)


def with_anthropic(base_url, api_key):
    client, messages = anthropic.Anthropic(base_url=base_url, api_key=api_key), list(QUESTION)
    for _ in range(TURNS):
        with client.messages.stream(model="any", messages=messages, tools=ANTHROPIC_TOOLS, max_tokens=5) as stream:
            blocks = stream.get_final_message().content
        calls = [block for block in blocks if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": str(sum(call.input.values()))} for call in calls
        ]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results or "Sure?"}]
    return len(str(messages))


def with_agents(base_url, api_key):
    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    model = agents.OpenAIChatCompletionsModel("any", openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    agent = agents.Agent(name="adder", model=model, tools=[add], model_settings=agents.ModelSettings(max_tokens=5))
    return len(asyncio.run(agents.Runner.run(agent, "2 + 3?", max_turns=100)).new_items)


def run(row, base_url, api_key):
    return globals()["with_" + row["client"]](base_url, api_key)


def raised(kind, call, **arguments):
    try:
        call(**arguments)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def check_openai():
    client = openai.OpenAI()
    assert len(client.models.list().data) == 1
    options = {
        "model": "any",
        "messages": QUESTION,
        "tools": TOOLS,
        "n": 32,
        "seed": 1,
        "max_tokens": 8,
        "logprobs": True,
    }
    whole = client.chat.completions.create(**options)
    assert max(len(choice.message.tool_calls or []) for choice in whole.choices) > 1
    assert any(choice.message.model_extra.get("reasoning_content") == "why" for choice in whole.choices)
    assert whole.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in whole.choices)

    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot

    def summary(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        return choice.message.content or "", calls, choice.finish_reason, [one.token for one in choice.logprobs.content]

    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    options = {"model": "any", "prompt": "x", "seed": 2, "max_tokens": 5}
    pieces = [chunk.choices[0].text for chunk in client.completions.create(stream=True, **options)]
    assert "".join(pieces) == client.completions.create(**options).choices[0].text

    ask = client.chat.completions.create
    assert raised(openai.BadRequestError, ask, model="any", messages=QUESTION * 1000).code == "context_length_exceeded"
    assert (
        raised(openai.BadRequestError, ask, model="any", messages=QUESTION, presence_penalty=1).param
        == "presence_penalty"
    )
    raised(openai.AuthenticationError, openai.OpenAI(api_key="wrong").models.list)
    raised(openai.NotFoundError, client.responses.create, model="any", input="x")


def check_anthropic():
    client = anthropic.Anthropic()
    options = {"model": "any", "messages": QUESTION, "system": "Be brief.", "tools": ANTHROPIC_TOOLS}
    replies = [client.messages.create(max_tokens=8, stop_sequences=["xx"], **options) for _ in range(60)]
    assert {block.type for reply in replies for block in reply.content} == {"text", "thinking", "tool_use"}
    assert {"end_turn", "tool_use", "stop_sequence"} <= {reply.stop_reason for reply in replies}
    assert client.messages.count_tokens(**options).input_tokens == replies[0].usage.input_tokens
    assert len(client.models.list().data) == 1
    error = raised(
        anthropic.BadRequestError, client.messages.create, model="any", messages=QUESTION * 1000, max_tokens=1
    )
    assert error.body["error"]["message"].startswith("prompt is too long")
    raised(anthropic.AuthenticationError, anthropic.Anthropic(api_key="wrong").messages.count_tokens, **options)


def check_litellm():
    for model, base in [("openai/any", "OPENAI_BASE_URL"), ("anthropic/any", "ANTHROPIC_BASE_URL")]:
        options = {"model": model, "api_base": os.environ[base], "max_tokens": 3}
        chunks = list(litellm.completion(messages=QUESTION, stream=True, **options))
        assert litellm.stream_chunk_builder(chunks).choices[0].finish_reason in ("stop", "length")
        raised(ContextWindowExceededError, litellm.completion, messages=QUESTION * 1000, **options)
        raised(AuthenticationError, litellm.completion, messages=QUESTION, api_key="wrong", **options)


if __name__ == "__main__":
    check_openai()
    check_anthropic()
    check_litellm()

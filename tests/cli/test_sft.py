"""Supervised fine-tuning. The rows' tokens, the loss and the steps are all taken again in transformers."""

import json

import pytest
import torch
from reference import EVERYTHING, GENTLE, SGD, check_change, flat
from support import END, ROOT, load_model, read_lines, save_model, sets, troupe, write_lines, write_run
from transformers import AutoTokenizer

CHAT = "{% for m in messages %}<s>{{ m.role }}\nBODY</s>\n{% endfor %}"
CHAT += "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TEMPLATES = {
    "plain": CHAT.replace("BODY", "{{ m.content }}"),
    # Like Qwen3's, it drops the reasoning of all turns but the last.
    "forgetful": CHAT.replace("BODY", "{{ m.content if loop.last else m.content.split('|')[-1] }}"),
}
CALL = {"type": "function", "function": {"name": "lookup", "arguments": '{"x": null}'}}
OBJECT_CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"x": None}}}
NO_REWARD = {"type": None, "pattern": None}


def say(role, content, **keys):
    return {"role": role, "content": content} | keys


def row_of(i):
    turns = [
        say("user", f"ask {i}"),
        say("assistant", "hm|yes" + "!" * i),
        say("user", "more"),
        say("assistant", "so|no"),
    ]
    return [
        {"prompt": f"row {i}", "completion": " ab" * i},
        {"messages": [say("system", "be brief"), *turns]},
        {"prompt": turns[:1], "completion": turns[1:2]},
        {"messages": [turns[0], turns[1] | {"weight": 0.0}, *turns[2:]]},
    ][i % 4]


def turns_of(tokenizer, row):
    """Each trained turn's context and tokens."""
    if isinstance(row.get("prompt"), str):
        return [
            (tokenizer(row["prompt"]).input_ids, [*tokenizer.encode(row["completion"], add_special_tokens=False), END])
        ]
    messages, turns = row.get("messages") or row["prompt"] + row["completion"], []
    for i, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight", 1):
            context = tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True)["input_ids"]
            # The template's line break follows the end token.
            turns.append((context, tokenizer.apply_chat_template(messages[: i + 1])["input_ids"][len(context) : -1]))
    return turns


def loss_of(model, tokenizer, rows):
    turns = [turn for row in rows for turn in turns_of(tokenizer, row)]
    return sum(
        len(tokens)
        * model(torch.tensor([context + tokens]), labels=torch.tensor([[-100] * len(context) + tokens])).loss
        for context, tokens in turns
    ) / sum(len(tokens) for _, tokens in turns)


def write_sft(folder, model, rows, **sections):
    return write_run(folder, model, rows, algorithm={"name": "sft"}, reward=NO_REWARD, **sections)


@pytest.mark.parametrize(
    ("family", "template", "command", "trainer"),
    [
        ("llama", "plain", "train", {}),
        ("qwen3", "forgetful", "train", {"ranks": 3, "shard": "optimizer"}),
        ("gemma3_text", "plain", "train", {"ranks": 2, "micro_batch_tokens": 20}),
        ("qwen3_5_text", "forgetful", "launch", EVERYTHING | GENTLE),
    ],
)
def test_steps_and_held_out_losses_match_transformers(tmp_path, family, template, command, trainer):
    folder = save_model(tmp_path / "model", family)
    (folder / "chat_template.jinja").write_text(TEMPLATES[template])
    rows, held_out = [row_of(i) for i in range(18)], [row_of(i) for i in range(20, 25)]
    data = {"shuffle": False, "validation": str(write_lines(tmp_path / "held_out.jsonl", held_out))}
    trainer = SGD | {"prompts_per_step": 6, "learning_rate": 0.1} | trainer
    troupe(command, write_sft(tmp_path, folder, rows, data=data, trainer=trainer, validation={"every_steps": 1}))

    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
    before, optimizer = flat(model), torch.optim.SGD(model.parameters(), lr=trainer["learning_rate"])
    losses, held_out_losses = [], [loss_of(model, tokenizer, held_out).item()]
    for first in range(0, 18, 6):
        loss = loss_of(model, tokenizer, rows[first : first + 6])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        held_out_losses.append(loss_of(model, tokenizer, held_out).item())
    for log, expected in (("metrics", losses), ("validation", held_out_losses)):
        assert [line["loss"] for line in read_lines(tmp_path / f"run/{log}.jsonl")] == pytest.approx(expected, abs=1e-4)
    check_change(before, model, load_model(tmp_path / "run/final"))
    assert any("branches" in row for row in read_lines(tmp_path / "run/rollouts.jsonl")) == (template == "forgetful")


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"prompt": "a", "completion": '[{"name": "Ann", "role": "CEO"}]'}, '[{"name": "Ann", "role": "CEO"}]</s>'),
        ({"messages": [say("user", "a"), say("assistant", "", tool_calls=[CALL])]}, 'lookup{"x": null}</s>'),
        ({"messages": [say("user", "a"), say("assistant", "", tool_calls=[OBJECT_CALL])]}, 'lookup{"x": null}</s>'),
        (
            {"messages": [say("user", "a", tool_calls=None), say("assistant", "", tool_calls=[OBJECT_CALL])]},
            "lookup{}</s>",
        ),
        ({"prompt": [say("user", "a"), say("assistant", "It is")], "completion": " 4"}, " 4</s>"),
    ],
)
def test_rows_are_trained_as_they_are_meant(tmp_path, tiny, row, trained):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    model = {
        "chat_template": CHAT.replace("BODY", "{{ m.content }}" + calls),
        "template_arguments": {"continue_final_message": True},
    }
    run = write_sft(tmp_path, tiny, [row], trainer={"steps": 1})
    troupe("train", run, *sets({f"model.{key}": value for key, value in model.items()}))
    sample, decode = read_lines(tmp_path / "run/rollouts.jsonl")[0], AutoTokenizer.from_pretrained(tiny).decode
    assert decode(sample["completion_ids"]) == trained and decode(sample["prompt_ids"]).count("<s>") < 3


def test_a_resumed_run_with_adapters_ends_as_an_unbroken_one(tmp_path, tiny):
    rows = [{"prompt": f"row {i}", "completion": "ab" * i} for i in range(10)]
    run = write_sft(tmp_path, tiny, rows, lora={"rank": 2}, trainer={"steps": 5}, run={"deterministic": True})
    troupe("train", run, "--set", "trainer.steps=2")
    troupe("launch", run)
    troupe("train", run, *sets({"run.dir": str(tmp_path / "unbroken")}))
    weights = [(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("run", "unbroken")]
    assert weights[0] == weights[1]


def test_the_final_model_starts_a_run_with_rewards(tmp_path):
    troupe("train", ROOT / "examples/sft.json", *sets({"run.dir": str(tmp_path / "sft")}))
    first, *_, last = read_lines(tmp_path / "sft/validation.jsonl")
    assert last["loss"] < first["loss"] / 4
    settings = {"model.path": str(tmp_path / "sft/final"), "model.random_weights": False, "trainer.steps": 2}
    troupe("train", ROOT / "examples/offline.json", *sets(settings | {"run.dir": str(tmp_path / "rl")}))
    assert read_lines(tmp_path / "rl/validation.jsonl")[0]["reward_mean"] > 0.7


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": "a"}, {}, "Give sft a prompt and a completion"),
        ({"messages": [say("user", "a")]}, {}, 'no message of the role "assistant"'),
        ({"messages": [say("user", "a"), say("assistant", "b", weight=0.5)]}, {}, "Give 0 to leave it untrained"),
        ({"messages": [say("user", "a"), say("assistant", "", tool_calls=[CALL])]}, {}, "leaves out a tool call"),
        ({"messages": [say("user", "a"), say("assistant", "b", thinking="why")]}, {}, 'leaves out the "thinking"'),
        ({"prompt": [say("user", "a"), say("assistant", "b")], "completion": "c"}, {}, "continue_final_message"),
        ({"prompt": [say("user", "a"), say("assistant", "b")]}, {"data.completion_field": "typo"}, '"typo"'),
        ({"prompt": "a", "completion": "b" * 50}, {"data.max_prompt_tokens": 40}, "are over 40 tokens"),
        ({"prompt": "a", "completion": "b"}, {"teacher.path": "examples/tiny-model"}, "Remove the teacher"),
    ],
    ids=json.dumps,
)
def test_what_cannot_be_trained_on_is_refused(tmp_path, tiny, row, settings, message):
    assert message in troupe("train", write_sft(tmp_path, tiny, [row]), *sets(settings), status=2, cwd=ROOT).stderr
    assert not (tmp_path / "run").exists()

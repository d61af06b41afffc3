"""Rows as TRL and verl take them become the prompts that transformers renders."""

import json
import math

import datasets
import pytest
import transformers
from support import read_lines, save_model, sets, troupe, write_lines, write_run

TEMPLATE = (
    "{% macro line(role, content) %}{{ role }}: {{ content | trim }}</s>{% endmacro %}"
    "{{ tools | tojson if tools else '' }}{% for m in messages %}{{ line(**m) }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ mood | default('') }}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "maximum": 1.5}}}]
USER = {"role": "user", "content": "hi there"}


def prompts_of(folder, run, *arguments):
    troupe("train", run, *arguments)
    return [line["prompt_ids"] for line in read_lines(folder / "run/rollouts.jsonl") if line["sample"] == 0]


def run_on(folder, model, rows, **data):
    sections = {"trainer": {"steps": 1, "prompts_per_step": len(rows)}, "rollout": {"max_new_tokens": 2}}
    return write_run(folder, model, rows, data={"shuffle": False} | data, **sections)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "saved", "saved dict"])
def test_parts_tools_and_arguments_of_a_row_reach_the_template(tmp_path, tiny, form):
    parts = [{"type": "text", "text": "hi "}, {"type": "text", "text": "there"}]
    plain = {"prompt": [USER | {"content": parts}], "tools": None, "chat_template_kwargs": None}
    rows = [plain, plain | {"tools": TOOLS}, plain | {"chat_template_kwargs": {"mood": "glad"}}]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "parquet")
    table.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "saved dict")
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    run = run_on(tmp_path, tiny, rows, train="train.jsonl" if form == "jsonl" else form)
    got = prompts_of(tmp_path, run, "--set", f"model.chat_template={tmp_path}/own.jinja")

    # final/ has the template that it was trained with.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final")
    for ids, options in zip(got, [{}, {"tools": TOOLS}, {"mood": "glad"}], strict=True):
        assert ids == tokenizer.apply_chat_template([USER], add_generation_prompt=True, **options).input_ids


@pytest.mark.parametrize("start", ["Step one:", "Step one: "])
def test_a_last_message_of_the_assistant_is_continued_or_refused(tmp_path, tiny, start):
    messages = [USER, {"role": "assistant", "content": start}]
    run = run_on(tmp_path, tiny, [{"prompt": messages}])
    said = troupe("check", run, status=2).stderr
    assert "line 1" in said and "take it out" in said and "continue_final_message" in said
    settings = sets({"model.template_arguments": {"continue_final_message": True}, "model.chat_template": TEMPLATE})
    assert "user: hi there</s>assistant: Step one:" in troupe("check", run, *settings).stdout
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    wanted = tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, continue_final_message=True)
    assert prompts_of(tmp_path, run, *settings) == [wanted.input_ids]


def test_a_sample_ends_where_the_template_ends_a_turn(tmp_path):
    model = save_model(tmp_path / "model")
    run = write_run(tmp_path, model, [{"prompt": [USER]}], rollout={"max_new_tokens": 200}, trainer={"steps": 1})
    troupe("train", run, *sets({"model.chat_template": TEMPLATE.replace("</s>", "\n<s>\n")}))
    samples = [line["completion_ids"] for line in read_lines(tmp_path / "run/rollouts.jsonl")]
    assert any(ids[-1] == 256 for ids in samples) and not any(256 in ids[:-1] for ids in samples)
    assert 256 in transformers.GenerationConfig.from_pretrained(tmp_path / "run/final").eos_token_id


def test_a_template_in_a_json_file_that_shows_only_parts(tmp_path, tiny):
    template = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    run = run_on(tmp_path, tiny, [{"prompt": [USER | {"content": [{"type": "text", "text": "hi"}]}]}])
    assert ': "[hi]"' in troupe("check", run, "--set", f"model.chat_template={tmp_path}/chat_template.json").stdout


def test_logprobs_reads_the_arguments_of_a_row(tmp_path):
    model = save_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": [USER], "completion": "a", "tools": TOOLS}])
    ids = json.loads(troupe("logprobs", "--model", model, "--data", rows).stdout)["prompt_ids"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert ids == tokenizer.apply_chat_template([USER], add_generation_prompt=True, tools=TOOLS).input_ids


def test_an_image_in_a_message_is_refused(tmp_path, tiny):
    run = run_on(tmp_path, tiny, [{"prompt": [USER | {"content": [{"type": "image"}]}]}])
    assert 'a part of the type "image"' in troupe("check", run, status=2).stderr


def test_a_repeated_header_and_pythons_nan_are_no_data(tmp_path, tiny):
    rows = [{"prompt": 'a "NaN', "answer": math.nan}, {"prompt": "b", "answer": -math.inf}]
    run = run_on(tmp_path, tiny, rows)
    wanted = prompts_of(tmp_path, run)
    assert {line["answer"] for line in read_lines(tmp_path / "run/rollouts.jsonl")} == {""}
    assert transformers.AutoTokenizer.from_pretrained(tiny).decode(wanted[0][1:]) == 'a "NaN'
    (tmp_path / "joined.csv").write_text('prompt,answer\n"a ""NaN",\n\ufeff"prompt",answer\nb,\nprompt,answer\n')
    assert "2 training prompts" in troupe("check", run, *sets({"data.train": str(tmp_path / "joined.csv")})).stdout


def test_a_saved_data_set_that_is_cut_short_is_refused(tmp_path, tiny):
    datasets.Dataset.from_list([{"prompt": "a"}]).save_to_disk(tmp_path / "saved")
    file = tmp_path / "saved" / json.loads((tmp_path / "saved/state.json").read_text())["_data_files"][0]["filename"]
    file.write_bytes(file.read_bytes()[:-8])
    assert "its end is missing" in troupe("check", run_on(tmp_path, tiny, [{}], train="saved"), status=2).stderr

"""Data in each format, as pyarrow, pandas and datasets write it, gives the same run as its JSON Lines twin."""

import base64
import csv
import datetime
import decimal
import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, TROUPE, json_lines, read_lines, sets, troupe, write_lines, write_run
from transformers import AutoTokenizer

ANSWERS = ["007", "1.0", "7", "98765432109876543210"]
ROWS = [
    {
        "data_source": f"set/{i % 2}",
        "prompt": [{"role": "user", "content": f'row {i}: "é",\n😀'} | ({"name": "N"} if i == 3 else {})],
        "reward_model": {"style": "rule", "ground_truth": ANSWERS[i % 4]},
        "extra_info": {"index": i},
    }
    for i in range(8)
]
AS_TEXT = [{key: value if key == "data_source" else json.dumps(value) for key, value in row.items()} for row in ROWS]
ONE_EPOCH = {
    "reward": {"type": "exact", "pattern": None},
    "algorithm": {"group_size": 1},
    "rollout": {"max_new_tokens": 1},
    "trainer": {"steps": None, "epochs": 1},
}


def seen_by_a_run(folder, model, **data):
    """Each row's tokens, and the checksum of all prompts, answers and sources."""
    troupe("train", write_run(folder, model, ROWS, data=data, **ONE_EPOCH))
    state = json.loads((folder / "run/checkpoints/step_2/state.json").read_text())
    return {row["row"]: row["prompt_ids"] for row in read_lines(folder / "run/rollouts.jsonl")}, state["data_checksum"]


@pytest.fixture(scope="module")
def twin(tmp_path_factory, tiny):
    return seen_by_a_run(tmp_path_factory.mktemp("twin"), tiny)


def test_prompts_are_those_of_transformers(twin, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    expected = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in ROWS]
    assert twin[0] == dict(enumerate(expected))


def as_large_lists(folder):
    message = pa.struct([(name, pa.large_string()) for name in ("role", "content", "name")])
    schema = pa.Table.from_pylist(ROWS).schema.set(1, pa.field("prompt", pa.large_list(message)))
    pq.write_table(pa.Table.from_pylist(ROWS, schema), folder / "t.parquet", row_group_size=3, compression="zstd")


def as_csv(folder):
    with (folder / "t.csv").open("w", encoding="utf-16", newline="") as file:
        header = [name.replace("_", " ").title() for name in ROWS[0]]
        csv.writer(file, delimiter=";").writerows([["My data"], [], header, *(row.values() for row in AS_TEXT)])


def as_shards(folder):
    pq.write_table(pa.Table.from_pylist(ROWS[:5]), folder / "t.0.parquet", row_group_size=2)
    pq.write_table(pa.Table.from_pylist(ROWS).slice(0, 0), folder / "t.1.parquet")
    write_lines(folder / "t.2.jsonl", ROWS[5:])


WRITERS = {
    "datasets": lambda folder: datasets.Dataset.from_list(ROWS).to_parquet(folder / "t.parquet", batch_size=3),
    "large lists": as_large_lists,
    "JSON text": lambda folder: pq.write_table(pa.Table.from_pylist(AS_TEXT), folder / "t.parquet", row_group_size=3),
    "array": lambda folder: (folder / "t.json").write_text(json.dumps(ROWS, indent=2), encoding="utf-8-sig"),
    "CSV": as_csv,
    "shards": as_shards,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_gives_the_run_of_its_twin(tmp_path, tiny, twin, kind):
    WRITERS[kind](tmp_path)
    assert seen_by_a_run(tmp_path, tiny, train="t.*") == twin


def test_parquet_values_are_those_of_pyarrow(tmp_path):
    dice = random.Random(0)
    text = lambda: "".join(dice.choices('a"\\\n\0é😀', k=dice.randrange(5)))  # noqa: E731
    kinds = [
        (pa.bool_(), lambda: dice.random() < 0.5),
        (pa.int8(), lambda: dice.randrange(-128, 128)),
        (pa.uint64(), lambda: dice.randrange(2**64)),
        (pa.int64(), lambda: dice.randrange(-(2**63), 2**63)),
        (pa.float64(), lambda: dice.choice([1.0, 1e22, dice.random()])),
        (pa.float32(), lambda: dice.randrange(100) / 4),
        (pa.string_view(), text),
        (pa.dictionary(pa.int32(), pa.string()), text),
        (pa.list_(pa.list_(pa.string())), lambda: [[text(), None], None, []][: dice.randrange(4)]),
        (pa.struct([("a", pa.large_list(pa.int32())), ("b", pa.string())]), lambda: {"a": [1], "b": None}),
        (pa.map_(pa.string(), pa.int32()), lambda: {text(): 1}),
    ]
    columns = [pa.array([make() if dice.random() < 0.8 else None for _ in range(700)], kind) for kind, make in kinds]
    table = pa.table(columns, names=[str(kind) for kind, _ in kinds])
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=300)
    reader = TROUPE.with_name("troupe-parquet")
    got = json_lines(troupe(tmp_path / "t.parquet", program=reader).stdout)
    assert repr(got) == repr(table.to_pylist(maps_as_pydicts="strict"))

    rare = {"d": [decimal.Decimal("98765432109876543210.50")], "f": pa.array([0.1], pa.float32()), "n": [float("nan")]}
    rare |= {"t": [datetime.date(2024, 2, 1)], "b": [b"\xff"], "j": pa.array(['{"a":\n1.50}'], pa.json_())}
    pq.write_table(pa.table(rare), tmp_path / "t.parquet")
    blob = base64.b64encode(b"\xff").decode()
    expected = f'{{"d":98765432109876543210.50,"f":0.1,"n":null,"t":"2024-02-01","b":"{blob}","j":{{"a": 1.50}}}}'
    assert troupe(tmp_path / "t.parquet", program=reader).stdout.strip() == expected


def test_bad_parquet_is_named_before_the_model_loads(tmp_path):
    rows = [row | ({"reward_model": None} if i == 6 else {}) for i, row in enumerate(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet", row_group_size=3)
    run = write_run(tmp_path, "/no/model", data={"train": "t.parquet"}, **ONE_EPOCH)
    assert 't.parquet, row 7: the field "reward_model.ground_truth"' in troupe("train", run, status=2).stderr
    assert '"extra_info"' in troupe("train", run, "--set", "data.prompt_field=question", status=2).stderr
    (tmp_path / "t.parquet").write_bytes((tmp_path / "t.parquet").read_bytes()[:-20])
    assert "t.parquet: cannot be read as Parquet" in troupe("train", run, status=2).stderr
    assert "no file matches" in troupe("train", run, "--set", "data.train=x*", status=2, cwd=tmp_path).stderr
    assert "is a folder" in troupe("train", run, "--set", f"data.train={tmp_path}", status=2).stderr


def test_a_run_that_tokenizes_as_it_goes_resumes_exactly(tmp_path, tiny):
    # With the begin token, a third of the prompts are one token too long.
    rows = [{"prompt": f"{i:05}" + "x" * (33 + i % 3)} for i in range(70_000)]
    settings = {"data": {"max_prompt_tokens": 40}, "rollout": {"max_new_tokens": 2}, "run": {"deterministic": True}}
    run = write_run(tmp_path, tiny, rows, **settings)
    assert "will be skipped: over 40" in troupe("train", run, *sets({"trainer.steps": 6})).stderr
    for steps in (3, 6):
        troupe("train", run, *sets({"trainer.steps": steps, "run.dir": str(tmp_path / "resumed")}))
    whole, resumed = (read_lines(tmp_path / name / "rollouts.jsonl") for name in ("run", "resumed"))
    assert whole == resumed
    assert len({row["row"] for row in whole}) == 24
    assert {(row["row"] % 3, len(row["prompt_ids"])) for row in whole} == {(0, 39), (1, 40)}
    plan = troupe("check", run, *sets({"trainer.steps": None, "trainer.epochs": 1})).stdout
    assert "46667 training prompts (23333 more skipped" in plan
    assert "steps   11667 of 4 prompts" in plan


def test_a_row_that_fails_in_its_turn_stops_the_run_with_a_checkpoint(tmp_path, tiny):
    model = tmp_path / "model"
    model.mkdir()
    for file in tiny.iterdir():
        (model / file.name).write_bytes(file.read_bytes())
    refusing = (
        "{% if messages[0].content == 'bad' %}{{ raise_exception('not that') }}{% endif %}{{ messages[0].content }}"
    )
    (model / "chat_template.jinja").write_text(refusing)
    rows = [{"prompt": "bad" if i == 21 else "good"} for i in range(70_000)]
    run = write_run(tmp_path, model, rows, data={"chat": True, "shuffle": False}, trainer={"steps": 9})
    said = troupe("train", run, status=2).stderr
    assert "train.jsonl, line 22" in said and "not that" in said
    assert (tmp_path / "run/checkpoints/step_3").exists()


def test_the_example_reads_raw_gsm8k(tmp_path, tiny):
    folder = ROOT / "../shared/data/gsm8k"
    if not folder.exists():
        pytest.skip("../shared/data is absent")
    settings = {"model.path": str(tiny), "data.train": str(folder / "train.jsonl"), "run.dir": str(tmp_path / "run")}
    settings |= {"data.validation": str(folder / "test.jsonl"), "validation.max_prompts": 2, "trainer.steps": 1}
    settings |= {"trainer.prompts_per_step": 2, "rollout.max_new_tokens": 4, "data.max_prompt_tokens": 2000}
    assert "7473 training prompts" in troupe("train", ROOT / "examples/gsm8k.json", *sets(settings)).stderr
    row = read_lines(tmp_path / "run/rollouts.jsonl")[0]
    question = read_lines(folder / "train.jsonl")[row["row"]]["question"]
    assert AutoTokenizer.from_pretrained(tiny).decode(row["prompt_ids"]).startswith(f"<s>user: {question}\nWork")


def test_a_run_file_may_have_comments_and_be_utf_16(tmp_path, tiny):
    run = write_run(tmp_path, tiny)
    clean = troupe("check", run).stdout.splitlines()[:4]
    run.write_text("// mine\r\n" + run.read_text().replace("}, ", "}, /* next */ // too\r\n"), encoding="utf-16")
    assert troupe("check", run).stdout.splitlines()[:4] == clean

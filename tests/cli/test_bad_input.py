"""Bad input exits 2, names its place and its mend, and leaves an existing run folder as it was."""

import os
import resource
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file
from support import ROOT, edit_json, read_lines, save_model, troupe, write_lines, write_run


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    rows = [{"prompt": f"row {i}", "answer": i} for i in range(8)]
    run = write_run(tmp_path_factory.mktemp("trained"), tiny, rows, reward={"type": "number", "pattern": None})
    troupe("train", run)
    write_lines(run.parent / "no_answer.jsonl", [*rows[:6], {"prompt": "p", "label": 1}])
    write_lines(run.parent / "words.jsonl", [{"prompt": "p", "answer": "many"}])
    write_lines(run.parent / "bad_prompt.jsonl", [{"prompt": [{"role": "user"}], "answer": 1}])
    write_lines(run.parent / "empty.jsonl", [])
    write_lines(run.parent / "other.jsonl", rows[::-1])
    return run


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            ["data.train=no_answer.jsonl", "model.path=/no/model"],
            ["no_answer.jsonl, line 7", '"answer"', "answer_field"],
        ),
        (["data.train=words.jsonl"], ["line 1", "no number"]),
        (["data.train=bad_prompt.jsonl"], ["line 1", '"content"']),
        (["data.train=empty.jsonl"], ["empty.jsonl has no rows"]),
        (["data.validation=absent.jsonl"], ["absent.jsonl", "Check the path"]),
        (["trainer.lr=1"], ['unknown key "trainer.lr"', '"trainer.learning_rate"']),
        (["trainer.learning_rate=0.5", "run.seed=1"], ["learning_rate: 0.001 -> 0.5", "run.seed", "--allow-changes"]),
        (["data.train=other.jsonl"], ["the rows differ", "--allow-changes"]),
        (["run.dir=train.jsonl/run"], ["run.dir", "train.jsonl is not a folder"]),
        (["trainer.steps=2"], ["has reached step 3"]),
        (["rollout.kv_cache_mib=0.001"], ["rollout.kv_cache_mib", "Raise it to"]),
        (["reward.type=regex", "reward.pattern=(a"], ["reward.pattern"]),
        (["trainer.tensor_parallel=2"], ["trainer.ranks", "no multiple"]),
        (["trainer.tensor_parallel=3", "trainer.ranks=3"], ["does not divide the key heads", "one of: 1, 2"]),
        (['trainer.offload=["kv_cache"]'], ['any of "parameters", "optimizer"']),
        (["trainer.activation_checkpointing=layer"], ["a list of any of"]),
        (["cluster.offload_dir=train.jsonl", "cluster.colocate=true"], ["cluster.offload_dir", "is not a folder"]),
        (["lora.alpha=8"], ["need lora.rank"]),
        (['lora.targets=["query"]', "lora.rank=2", "run.dir=new"], ['"query"', "down_proj, gate_proj"]),
        (["reward.type=null"], ["reward.type is missing"]),
    ],
    ids=lambda value: value[0],
)
def test_a_bad_run_is_refused(trained, command, settings, words):
    before = contents(trained.parent / "run")
    overrides = [part for setting in settings for part in ("--set", setting)]
    result = troupe(command, *overrides, trained, status=2, cwd=trained.parent)
    assert all(word in result.stderr for word in words), result.stderr
    assert result.stdout == ""
    assert contents(trained.parent / "run") == before


def test_allow_changes_goes_on(trained, tmp_path):
    run = shutil.copytree(trained.parent / "run", tmp_path / "run")
    changes = ["--set", f"run.dir={run}", "--set", "trainer.steps=4", "--set", "trainer.learning_rate=0.5"]
    troupe("train", trained, *changes, "--allow-changes")
    assert [line["learning_rate"] for line in read_lines(run / "metrics.jsonl")] == [0.001, 0.001, 0.001, 0.5]


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def drop_tensor(folder):
    tensors = load_file(shard(folder))
    save_file(dict(list(tensors.items())[1:]), shard(folder))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: shard(folder).unlink(), "model-00002-of"),
        (lambda folder: os.truncate(shard(folder), 5000), "not a whole safetensors file"),
        (drop_tensor, "lacks the tensor model."),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda folder: edit_json(folder / "config.json", model_type="mamba"), "mamba"),
        (lambda folder: edit_json(folder / "config.json", rope_scaling={"rope_type": "longrope"}), "longrope"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=3), "model.layers.2."),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=1), "model.layers.1."),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=7), "has the shape"),
        (lambda folder: edit_json(folder / "config.json", max_position_embeddings=20), "rollout.max_new_tokens"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% include 'x' %}"), "include"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
        (shutil.rmtree, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_is_refused(tmp_path, damage, words):
    folder = save_model(tmp_path / "model", shard="100KB")
    damage(folder)
    run = write_run(tmp_path, folder, [{"prompt": [{"role": "user", "content": "hi"}]}])
    assert words in troupe("train", run, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_prompts_over_the_limit_are_skipped_and_counted_never_cut(tmp_path, tiny):
    # The template adds 18 tokens.
    rows = [{"prompt": [{"role": "user", "content": "x" * (length - 18)}]} for length in (29, 31, 30)]
    result = troupe("train", write_run(tmp_path, tiny, rows, data={"max_prompt_tokens": 30}))
    assert "1 more skipped: over 30 tokens" in result.stderr
    seen = {(row["row"], len(row["prompt_ids"])) for row in read_lines(tmp_path / "run/rollouts.jsonl")}
    assert seen == {(0, 29), (2, 30)}


def test_a_full_disk_keeps_the_last_checkpoint(trained, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    run = shutil.copytree(trained.parent / "run", tmp_path / "run")
    settings = ["--set", f"run.dir={run}", "--set", "trainer.steps=4", "--set", "checkpoint.keep=1"]
    environment = os.environ | {"UCX_TLS": "self"}  # shared memory is a file too
    result = troupe("train", trained, *settings, status=1, preexec_fn=limit_file_size, env=environment)
    assert "optimizer.safetensors" in result.stderr
    assert os.listdir(run / "checkpoints") == ["step_3"]
    assert "resuming after step 3" in troupe("train", trained, *settings).stderr


def test_check_prints_the_plan_and_writes_nothing(tmp_path, tiny):
    gsm8k = ROOT / "../shared/data/gsm8k/train.jsonl"
    if not gsm8k.exists():
        pytest.skip("../shared/data is absent")
    data = {"train": str(gsm8k), "prompt_field": "question"}
    result = troupe("check", write_run(tmp_path, tiny, data=data, reward={"type": "number", "pattern": None}))
    assert all(words in result.stdout for words in ("7473 training prompts", "fully asynchronous", "trainer", "MiB"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "arguments",
    [[], ["trian"], ["train"], ["train", "absent.json"], ["export", ".", "--out", "x"], ["generate", "--model", "."]],
    ids=str,
)
def test_a_bad_command_line_is_refused(tmp_path, arguments):
    assert troupe(*arguments, status=2, cwd=tmp_path).stderr.startswith("troupe: ")
    assert not os.listdir(tmp_path)

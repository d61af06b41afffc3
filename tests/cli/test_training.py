"""Whole runs: their updates redone in transformers, what they learn, and how they resume."""

import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
import transformers
from reference import check_change_in_weights
from safetensors.torch import load_file, save_file
from support import END, ROOT, TROUPE, load_model, read_lines, save_model, troupe, write_run


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sgd_steps_match_transformers(tmp_path, family, staleness):
    model = save_model(tmp_path / "model", family, tie_word_embeddings=True)
    trainer = {"steps": 5, "optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "micro_batch_tokens": 150}
    # With one sync per three steps, staleness 2 is certain to occur, whatever the timing.
    sync = {"max_staleness": staleness, "every_steps": staleness + 1, "bucket_mib": 0.01}
    rollout = {"temperature": 0.7, "max_new_tokens": 30}
    troupe("train", write_run(tmp_path, model, trainer=trainer, sync=sync, rollout=rollout))
    metrics = read_lines(tmp_path / "run/metrics.jsonl")
    assert max(line["staleness_max"] for line in metrics) == staleness
    assert (max(line["clip_fraction"] for line in metrics) > 0) == (staleness > 0)
    check_change_in_weights(model, tmp_path / "run")


def test_asynchronous_adamw_steps_match_transformers(tmp_path):
    model = save_model(tmp_path / "model", attention_bias=True)
    trainer = {"steps": 5, "learning_rate": 3e-3, "weight_decay": 0.1, "max_grad_norm": 0.1, "adam_epsilon": 1e-6}
    troupe("train", write_run(tmp_path, model, trainer=trainer, rollout={"workers": 2, "max_new_tokens": 60}))
    ended = [row for row in read_lines(tmp_path / "run/rollouts.jsonl") if row["stop"] == "eos"]
    assert ended, "the end token, which is also the pad and is in each prompt, was never drawn"
    assert all(row["completion_ids"][-1] == END and row["loss_mask"][-1] == 1 for row in ended)
    check_change_in_weights(model, tmp_path / "run")


@pytest.mark.parametrize("staleness", [0, 2])
def test_sgd_steps_of_a_real_model_match_transformers(tmp_path, hub_model, staleness):
    model = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [{"prompt": [{"role": "user", "content": f"Name a {thing}."}]} for thing in ("river", "bird", "tool")]
    sections = {
        "trainer": {"steps": 3, "prompts_per_step": 1, "optimizer": "sgd", "learning_rate": 0.003, "max_grad_norm": 0},
        "algorithm": {"group_size": 6},
        "rollout": {"max_new_tokens": 8},
        "sync": {"max_staleness": staleness, "every_steps": staleness + 1},
    }
    troupe("train", write_run(tmp_path, model, rows, **sections))
    check_change_in_weights(model, tmp_path / "run")
    shutil.rmtree(tmp_path / "run")


def test_the_offline_example_learns_without_the_hub(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    result = troupe("train", ROOT / "examples/offline.json", "--set", f"run.dir={tmp_path}", env=environment)
    rewards = [line["reward_mean"] for line in read_lines(tmp_path / "metrics.jsonl")]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.5
    before, *_, after = read_lines(tmp_path / "validation.jsonl")
    assert after["reward_mean"] > before["reward_mean"] + 0.5
    assert all(words in result.stdout for words in ("before:", "after:", str(tmp_path / "final")))
    roles = {line["role"] for line in read_lines(tmp_path / "events.jsonl")}
    assert roles >= {"coordinator", "loader", "trainer", "checkpoint_engine", "rollout", "reward", "monitor"}

    example = after["examples"][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "final")
    logits = load_model(tmp_path / "final")(torch.tensor([tokenizer(example["prompt"]).input_ids])).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == example["text"]


def test_three_steps_a_resume_and_three_more_equal_six(tmp_path, tiny):
    trainer = {"steps": 6, "schedule": "cosine", "warmup_steps": 2, "decay_steps": 6, "micro_batch_tokens": 1}
    # One thread, one group per step and one sample per pass: the order of all sums is fixed.
    sections = {"trainer": trainer | {"prompts_per_step": 1}, "sync": {"max_staleness": 0}, "run": {"threads": 1}}
    run = write_run(tmp_path, tiny, checkpoint={"keep": 1, "every_steps": 2}, **sections)
    troupe("train", run, "--set", f"run.dir={tmp_path / 'whole'}")
    troupe("train", run, "--set", "trainer.steps=3")
    assert "resuming after step 3" in troupe("train", run, "--set", "rollout.workers=2").stderr
    troupe("train", run)
    for name in ("final/model.safetensors", "checkpoints/step_6/optimizer.safetensors", "rollouts.jsonl"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes(), name
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_6"]


def signal_after(run, step, number):
    metrics = run.parent / "run/metrics.jsonl"
    with subprocess.Popen([TROUPE, "train", run], stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= step):
            time.sleep(0.002)
        job.send_signal(number)
    return job.returncode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_every_finished_step(tmp_path, tiny, number):
    run = write_run(tmp_path, tiny, trainer={"steps": 100000}, checkpoint={"every_steps": 0})
    assert signal_after(run, 3, number) == 128 + number
    steps = len(read_lines(tmp_path / "run/metrics.jsonl"))
    assert os.listdir(tmp_path / "run/checkpoints") == [f"step_{steps}"]
    troupe("train", run, "--set", f"trainer.steps={steps + 1}")
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == list(range(1, steps + 2))


def test_after_three_kills_each_prompt_is_trained_once_per_epoch(tmp_path, tiny):
    trainer = {"steps": None, "epochs": 41}
    run = write_run(tmp_path, tiny, trainer=trainer, checkpoint={"every_steps": 2, "keep": 1}, rollout={"workers": 2})
    for step in (5, 12, 23):
        assert signal_after(run, step, signal.SIGKILL) == -signal.SIGKILL
    troupe("train", run)
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == list(range(1, 104))
    rows = [(row["epoch"], row["row"]) for row in read_lines(tmp_path / "run/rollouts.jsonl") if row["sample"] == 0]
    assert sorted(rows) == [(epoch, row) for epoch in range(41) for row in range(10)]


@pytest.mark.parametrize("kind", ["sharded bf16", "gpt2 without its prefix"])
def test_export_without_training_gives_the_model_back(tmp_path, kind):
    if kind == "sharded bf16":
        model = save_model(tmp_path / "model", dtype=torch.bfloat16, shard="40KB")
    else:
        model = save_model(tmp_path / "model", "gpt2")
        tensors = load_file(model / "model.safetensors")
        save_file({k.removeprefix("transformer."): v for k, v in tensors.items()}, model / "model.safetensors")
    troupe("train", write_run(tmp_path, model, trainer={"steps": 0}))
    troupe("export", tmp_path / "run", "--out", tmp_path / "out")
    original = {name: value for file in model.glob("*.safetensors") for name, value in load_file(file).items()}
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported.keys() == original.keys()
    assert all(torch.equal(exported[name], original[name].float()) for name in original)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (model / name).read_bytes()
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.float32
    assert "exists already" in troupe("export", tmp_path / "run", "--out", model, status=2).stderr

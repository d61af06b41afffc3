"""Sharded, tensor-parallel, checkpointed and offloaded jobs: the same result, from files that only the loader sees."""

import os
import signal
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from jobs import ENDLESS, Job, events_of, stand_in_for_ssh
from reference import BOTH, EVERYTHING, GENTLE, SGD, check_change_in_weights
from safetensors.torch import load_file
from support import edit_json, read_lines, save_model, sets, troupe, write_run

BLOCKS = ["attention", "mlp", "norms"]


@pytest.mark.parametrize(
    ("family", "command", "transports", "trainer"),
    [
        ("llama", "launch", "sm,self,tcp", EVERYTHING),
        ("qwen3", "launch", "tcp", EVERYTHING | {"activation_checkpointing": ["norms"], "shard": "optimizer"}),
        ("gpt2", "train", "sm,self,tcp", EVERYTHING | {"activation_checkpointing": BLOCKS}),
        ("qwen2", "launch", "sm,self,tcp", {"ranks": 4, "tensor_parallel": 2}),
        ("qwen3", "train", "sm,self,tcp", {"ranks": 3, "shard": "full"}),
        ("qwen3_5", "launch", "sm,self,tcp", EVERYTHING | GENTLE),
        (
            "qwen3_5_text",
            "train",
            "sm,self,tcp",
            EVERYTHING | GENTLE | {"activation_checkpointing": BLOCKS, "shard": "optimizer"},
        ),
        ("gemma3_text", "launch", "sm,self,tcp", EVERYTHING | {"activation_checkpointing": BLOCKS}),
    ],
)
def test_a_layout_takes_the_steps_that_transformers_takes(tmp_path, family, command, transports, trainer):
    model = save_model(tmp_path / "model", family, tie_word_embeddings=family != "qwen3")
    sections = {"rollout": {"workers": 3}, "sync": {"bucket_mib": 0.01, "max_staleness": 0}}
    run = write_run(tmp_path, model, trainer=SGD | trainer, **sections)
    troupe(command, run, env=os.environ | {"UCX_TLS": transports})
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)
    assert all(line["logprob_gap_max"] < 1e-4 for line in read_lines(tmp_path / "run/metrics.jsonl"))


def test_workers_that_cannot_see_the_model_get_only_their_share_and_publish_only_that(tmp_path):
    model = save_model(tmp_path / "model", hidden_size=96, intermediate_size=201, tie_word_embeddings=True)
    # The launcher's folder has it. Workers start in another.
    path = "/proc/self/cwd/model"
    cluster = {"hosts": ["127.0.0.2"], "ssh": stand_in_for_ssh(tmp_path, f"cd / && test ! -e {path} || exit 9")}
    trainer = SGD | {"ranks": 4, "tensor_parallel": 2, "shard": "full"}
    troupe("launch", write_run(tmp_path, path, trainer=trainer, cluster=cluster), cwd=tmp_path)
    check_change_in_weights(model, tmp_path / "run")

    whole = sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())
    for rank in range(4):
        (loaded,) = events_of(tmp_path / "run", "pulled", role="trainer", rank=rank)
        sent = events_of(tmp_path / "run", "served", role="trainer", rank=rank)
        assert {event["detail"] for event in sent} == {"to rollout 0", "to checkpoint_writer 0"}
        assert all(event["bytes"] == pytest.approx(whole / 4, rel=0.05) for event in [loaded, *sent])


def test_a_checkpoint_of_any_layout_resumes_in_any_other(tmp_path, tiny):
    layouts = [
        {},
        {"ranks": 3, "shard": "optimizer"},
        {"ranks": 2, "tensor_parallel": 2, "offload": ["optimizer"]},
        EVERYTHING,
    ]
    # A tour on which each of them follows each other one.
    tour = [0, 1, 2, 3, 0, 2, 1, 3, 2, 0, 3, 1, 0]
    assert len(set(pairwise(tour))) == 12
    trainer = {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "steps": len(tour), "prompts_per_step": 2}
    # The reference has to stay the original model too.
    run = write_run(tmp_path, tiny, trainer=trainer, sync={"max_staleness": 0}, algorithm={"kl_coef": 0.1})
    for step, index in enumerate(tour, 1):
        settings = {f"trainer.{key}": value for key, value in layouts[index].items()}
        troupe("launch" if step % 4 == 0 else "train", run, *sets(settings | {"trainer.steps": step}))
    check_change_in_weights(tiny, tmp_path / "run")
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["kl"] > 1e-3


@pytest.mark.parametrize("layout", [EVERYTHING, {"ranks": 3, "shard": "optimizer"}])
def test_a_signal_saves_every_finished_step_of_all_shards(tmp_path, tiny, layout):
    run = write_run(tmp_path, tiny, trainer=ENDLESS | layout, checkpoint={"every_steps": 0})
    for _ in range(3):
        with Job("launch", run) as job:
            job.train(2)
            job.process.terminate()
            assert job.wait() == 143
        assert job.saved_step() == job.steps()


def test_a_lost_shard_is_named_and_the_last_checkpoint_resumes(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS | EVERYTHING, checkpoint={"every_steps": 3})
    with Job("launch", run, "--set", "cluster.max_restarts=0") as job:
        job.train(4)
        os.kill(job.pid("trainer", 2), signal.SIGKILL)
        assert job.wait() == 1
    assert job.last_line().startswith("troupe: trainer 2 failed: lost process")
    saved = job.saved_step()
    assert saved >= 3
    troupe("train", run, "--set", f"trainer.steps={saved + 1}")


@pytest.mark.parametrize("colocate", [False, True])
def test_offloaded_roles_have_the_newest_weights_and_stay_offloaded(tmp_path, tiny, colocate):
    sections = {
        "trainer": {"steps": 5, "learning_rate": 3e-3, "adam_epsilon": 1e-4, "offload": BOTH},
        "rollout": {"workers": 3, "offload": ["parameters", "kv_cache"]},
        "sync": {"max_staleness": 0, "bucket_mib": 0.02},
        "checkpoint": {"every_steps": 2, "keep": 9},
        "cluster": {"colocate": colocate, "offload_dir": "spill"},
    }
    run = write_run(tmp_path, tiny, **sections)
    troupe("launch", run)
    folder = tmp_path / "run"
    check_change_in_weights(tiny, folder)
    assert all(line["logprob_gap_max"] < 1e-4 for line in read_lines(folder / "metrics.jsonl"))
    # Five steps, five syncs and three checkpoints, and only the steps brought it back.
    states = [e["event"] for e in read_lines(folder / "events.jsonl") if e["role"] == "trainer" and "memory_mib" in e]
    assert states == ["offloaded"] + ["resident", "offloaded"] * 5
    assert os.listdir(tmp_path / "spill") == []

    troupe("train", run, *sets({"run.dir": str(tmp_path / "two"), "trainer.steps": 2, "trainer.offload": []}))
    for name in ("model/model.safetensors", "optimizer.safetensors"):
        got, expected = (load_file(run_dir / "checkpoints/step_2" / name) for run_dir in (folder, tmp_path / "two"))
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("every", [1, 3])
def test_colocated_roles_are_never_on_the_device_together(tmp_path, tiny, every):
    sections = {"trainer": SGD | {"steps": 7, "ranks": 2}, "rollout": {"workers": 2}, "sync": {"every_steps": every}}
    run = write_run(tmp_path, tiny, cluster={"colocate": True}, data={"validation": "train.jsonl"}, **sections)
    troupe("launch", run)
    check_change_in_weights(tiny, tmp_path / "run")
    changes = sorted(
        (e for e in read_lines(tmp_path / "run/events.jsonl") if "memory_mib" in e), key=lambda e: e["time"]
    )
    on_device = set()
    for event in changes:
        (on_device.discard if event["event"] == "offloaded" else on_device.add)((event["role"], event["rank"]))
        assert len({role for role, _ in on_device}) <= 1
    assert len(changes) > 30
    assert len(read_lines(tmp_path / "run/validation.jsonl")) == 2


def test_bfloat16_computes_near_float32_and_keeps_float32_weights(tmp_path, tiny):
    trainer = {"learning_rate": 1e-6, "ranks": 4, "tensor_parallel": 2, "shard": "optimizer"}
    run = write_run(tmp_path, tiny, trainer=trainer, sync={"max_staleness": 0})
    edit_json(run, model={"path": str(tiny), "dtype": "bfloat16"})
    with open("/proc/cpuinfo") as info:
        emulated = "avx512_bf16" not in info.read()
    assert ("only emulates bfloat16" in troupe("check", run).stdout) == emulated
    assert troupe("launch", run).stderr.count("only emulates bfloat16") == emulated
    assert all(1e-4 < line["logprob_gap_mean"] < 0.05 for line in read_lines(tmp_path / "run/metrics.jsonl"))
    before = load_file(tiny / "model.safetensors")["model.norm.weight"]
    after = load_file(tmp_path / "run/checkpoints/step_3/model/model.safetensors")["model.norm.weight"]
    assert 0 < (after - before).abs().max() < 4e-6


def test_trainers_relay_frozen_weights_in_bfloat16(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer={"ranks": 4, "steps": 1}, lora={"rank": 2})
    troupe("train", run, "--set", "model.dtype=bfloat16")
    assert events_of(tmp_path / "run", "served", role="trainer", version=0)
    assert not events_of(tmp_path / "run", "rerouted")


@pytest.mark.parametrize("transports", ["sm,self", "tcp"])
def test_turns_and_sharded_checkpoints_leave_descriptors_and_mappings_flat(tmp_path, tiny, transports):
    sections = {
        "trainer": ENDLESS | {"ranks": 2, "shard": "full", "prompts_per_step": 1},
        "cluster": {"colocate": True},
    }
    run = write_run(tmp_path, tiny, checkpoint={"every_steps": 1}, rollout={"max_new_tokens": 2}, **sections)
    with Job("launch", run, UCX_TLS=transports) as job:

        def held_after(steps):
            job.train(steps)
            folders = [Path(f"/proc/{pid}") for pid in [job.process.pid, *job.workers()]]
            return [
                len(os.listdir(folder / "fd")) + (folder / "maps").read_text().count(" rw-s ") for folder in folders
            ]

        early, late = held_after(10), held_after(60)
    assert all(now < before + 30 for before, now in zip(early, late, strict=True))

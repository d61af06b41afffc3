"""Trainers that divide experts or tokens, samplers of several ranks, updates in place, and delta sync."""

import os
import signal

import pytest
from jobs import ENDLESS, Job, check_each_prompt_once, events_of
from reference import EVERYTHING, GENTLE, SGD, check_change_in_weights
from safetensors.torch import load_file
from support import largest_gap, load_model, read_lines, save_model, sets, troupe, write_run

ON_POLICY = {"sync": {"bucket_mib": 0.02, "max_staleness": 0}, "algorithm": {"group_size": 4}}
TCP = os.environ | {"UCX_TLS": "tcp"}


def check_steps(model, run):
    check_change_in_weights(model, run, tolerance=1e-4)
    assert all(line["logprob_gap_max"] < 1e-4 for line in read_lines(run / "metrics.jsonl"))


def same_files(tmp_path, *runs):
    names = ("rollouts.jsonl", "final/model.safetensors")
    return len({tuple((tmp_path / run / name).read_bytes() for name in names) for run in runs}) == 1


@pytest.mark.parametrize(
    ("family", "command", "trainer", "rollout"),
    [
        (
            "qwen3_moe",
            "launch",
            {"ranks": 4, "expert_parallel": 2, "shard": "optimizer"},
            {"tensor_parallel": 2, "workers": 2},
        ),
        ("granitemoe", "train", {"ranks": 4, "expert_parallel": 2}, {"update_in_place": True}),
        (
            "glm4_moe",
            "train",
            {"ranks": 3, "expert_parallel": 3, "shard": "full", "activation_checkpointing": ["mlp", "norms"]},
            {},
        ),
        ("deepseek_v3", "train", EVERYTHING | {"expert_parallel": 2, "context_parallel": 2}, {"tensor_parallel": 4}),
        (
            "qwen3_5_moe",
            "launch",
            EVERYTHING | {"expert_parallel": 2},
            {"tensor_parallel": 2, "update_in_place": True, "offload": ["parameters", "kv_cache"]},
        ),
        ("qwen3_5_text", "train", {"ranks": 4, "context_parallel": 2, "shard": "optimizer"}, {}),
        ("gpt2", "train", {"ranks": 4, "context_parallel": 4}, {"tensor_parallel": 2}),
        (
            "gemma3_text",
            "train",
            {"ranks": 6, "context_parallel": 6, "activation_checkpointing": ["attention", "norms"]},
            {},
        ),
    ],
)
def test_a_layout_takes_the_steps_that_transformers_takes(tmp_path, family, command, trainer, rollout):
    model = save_model(
        tmp_path / "model", family, fused=family == "glm4_moe", tie_word_embeddings=family == "granitemoe"
    )
    run = write_run(tmp_path, model, trainer=SGD | GENTLE | {"steps": 2} | trainer, rollout=rollout, **ON_POLICY)
    troupe(command, run, env=TCP if family == "qwen3_moe" else None)
    check_steps(model, tmp_path / "run")


def test_ranks_without_a_token_or_an_expert_to_compute_hang_nothing(tmp_path):
    model = save_model(
        tmp_path / "model", "qwen3_moe", num_experts_per_tok=1, norm_topk_prob=False, num_attention_heads=4
    )
    sections = {
        "algorithm": {"name": "gspo", "group_size": 2, "entropy_coef": 0.1},
        "rollout": {"max_new_tokens": 1},
        "sync": {"max_staleness": 0},
    }
    trainer = SGD | GENTLE | {"ranks": 4, "expert_parallel": 4, "context_parallel": 4, "prompts_per_step": 1}
    troupe("train", write_run(tmp_path, model, [{"prompt": "a"}], trainer=trainer, **sections))
    check_steps(model, tmp_path / "run")
    assert min(line["idle_experts"] for line in read_lines(tmp_path / "run/metrics.jsonl")) > 0.7


def test_each_rank_loads_publishes_and_pulls_only_its_own(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=64)
    sections = {"trainer": {"ranks": 4, "expert_parallel": 4, "steps": 2}, "rollout": {"tensor_parallel": 2}}
    troupe("launch", write_run(tmp_path, model, **sections, **ON_POLICY))
    tensors, run = load_file(model / "model.safetensors"), tmp_path / "run"
    whole = sum(tensor.nbytes for tensor in tensors.values())
    experts = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name)
    assert {event["bytes"] for event in events_of(run, "pulled", role="trainer")} == {whole - experts * 3 / 4}
    saved = [event["bytes"] / 3 for event in events_of(run, "served", role="trainer", detail="to checkpoint_writer 0")]
    assert sorted(saved) == [experts / 4] * 3 + [whole - experts * 3 / 4]
    for role in ("rollout", "rollout_follower"):
        pulled = events_of(run, "pulled", role=role)
        assert len(pulled) >= 2 and all(event["bytes"] == pytest.approx(whole / 2, rel=0.02) for event in pulled)


def test_a_checkpoint_of_experts_resumes_in_other_layouts(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", fused=True)
    layouts = [
        {"ranks": 4, "expert_parallel": 4},
        EVERYTHING | {"expert_parallel": 2},
        {},
        {"ranks": 4, "expert_parallel": 2, "context_parallel": 2, "shard": "full"},
        {"ranks": 2, "tensor_parallel": 2},
    ]
    trainer = {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "prompts_per_step": 2}
    run = write_run(tmp_path, model, trainer=trainer, sync={"max_staleness": 0}, algorithm={"kl_coef": 0.1})
    for step, layout in enumerate(layouts, 1):
        settings = {f"trainer.{key}": value for key, value in layout.items()}
        troupe("train", run, *sets(settings | {"trainer.steps": step, "rollout.tensor_parallel": 1 + step % 2}))
    check_change_in_weights(model, tmp_path / "run")


def test_a_split_sampler_with_adapters_takes_turns_with_the_trainers(tmp_path):
    model = save_model(tmp_path / "model", "deepseek_v3")
    sections = {"lora": {"rank": 3}, "cluster": {"colocate": True}, "rollout": {"tensor_parallel": 2}}
    troupe(
        "launch",
        write_run(tmp_path, model, trainer={"ranks": 2, "expert_parallel": 2, "learning_rate": 1e-2}, **sections),
    )
    assert all(line["logprob_gap_max"] < 1e-4 for line in read_lines(tmp_path / "run/metrics.jsonl"))


def test_a_split_sampler_is_replaced_as_one(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS | {"learning_rate": 1e-5}, rollout={"tensor_parallel": 2})
    with Job("launch", run) as job:
        for victim in ("rollout_follower", "rollout", "trainer"):
            job.train(2)
            before = {job.pid(role, 0) for role in ("rollout", "rollout_follower")}
            os.kill(job.pid(victim, 0), signal.SIGKILL)
            job.wait_for(lambda victim=victim: job.events("restart", role=victim))
            job.train(5)
            after = {job.pid(role, 0) for role in ("rollout", "rollout_follower")}
            assert len(before & after) == (2 if victim == "trainer" else 0)
        job.process.terminate()
        assert job.wait() == 143
    assert len(job.events("restart")) == 3
    check_each_prompt_once(job.folder)


def test_a_split_sampler_that_is_idle_on_tcp_outlives_the_trainers(tmp_path, tiny):
    """Its first rank then closes a group whose other ranks have left in the middle of an operation."""
    sections = {"rollout": {"tensor_parallel": 2}, "cluster": {"timeout_seconds": 2}}
    run = write_run(tmp_path, tiny, trainer=ENDLESS | {"learning_rate": 1e-5}, **sections)
    with Job("launch", run, UCX_TLS="tcp") as job:
        job.train(2)
        os.kill(job.pid("trainer", 0), signal.SIGSTOP)
        job.wait_for(lambda: job.events("restart", role="trainer"))
        job.train(5)
        job.process.terminate()
        assert job.wait() == 143
    check_each_prompt_once(job.folder)


def test_an_update_in_place_changes_no_bit_of_a_stale_run(tmp_path, tiny):
    sections = {
        "run": {"deterministic": True},
        "sync": {"max_staleness": 2, "bucket_mib": 0.01},
        "rollout": {"workers": 3},
    }
    run = write_run(
        tmp_path,
        tiny,
        trainer={"steps": 6},
        data={"validation": "train.jsonl"},
        validation={"every_steps": 2},
        **sections,
    )
    troupe("train", run)
    troupe("train", run, *sets({"rollout.update_in_place": True, "run.dir": str(tmp_path / "in_place")}))
    assert same_files(tmp_path, "run", "in_place")


def test_groups_keep_their_cache_while_a_version_arrives_in_place(tmp_path, tiny):
    rollout = {
        "update_in_place": True,
        "offload": ["kv_cache"],
        "tensor_parallel": 2,
        "max_new_tokens": 100,
        "ignore_eos": True,
        "max_sequences": 12,
    }
    trainer = {"steps": 6, "prompts_per_step": 1, "learning_rate": 1e-12}
    troupe("train", write_run(tmp_path, tiny, rollout=rollout | {"lengths": [100, 31, 72]}, trainer=trainer))
    rows = read_lines(tmp_path / "run/rollouts.jsonl")
    assert any(len(set(row["versions"])) > 1 for row in rows) and largest_gap(load_model(tiny), rows) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [{"rollout.workers": 4}, {"rollout.tensor_parallel": 2, "rollout.update_in_place": True, "trainer.ranks": 2}],
)
def test_delta_sync_sends_little_and_changes_no_bit(tmp_path, settings):
    model = save_model(tmp_path / "model", "qwen3_moe")
    sections = {
        "run": {"deterministic": True},
        "sync": {"max_staleness": 0, "bucket_mib": 0.05},
        "rollout": {"dtype": "bfloat16"},
    }
    run = write_run(tmp_path, model, trainer={"steps": 5, "learning_rate": 1e-6}, **sections)
    troupe("launch", run, *sets(settings), env=TCP)
    troupe("launch", run, *sets(settings | {"sync.delta": False, "run.dir": str(tmp_path / "whole")}), env=TCP)
    assert same_files(tmp_path, "run", "whole")
    delta, whole = (events_of(tmp_path / name, "pulled", role="rollout") for name in ("run", "whole"))
    (size,) = {event["bytes"] for event in whole}
    assert {event["bytes"] for event in delta if event["version"] < 2} == {size}
    # A sampler that has had no task in a step may lack the base of the next.
    assert sum(0 < event["bytes"] < size / 10 for event in delta) >= 3

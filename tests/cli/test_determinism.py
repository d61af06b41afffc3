"""With run.deterministic, nothing but the settings and the trainers' layout decides the weights."""

import json
import re
import subprocess
import sys

import pytest
from jobs import stand_in_for_ssh
from reference import check_change_in_weights
from support import ROOT, TROUPE, read_lines, save_model, sets, troupe, write_run


def results(folder):
    return [(folder / name).read_bytes() for name in ("final/model.safetensors", "rollouts.jsonl")]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sync.every_steps": 3, "sync.max_staleness": 4, "rollout.dtype": "bfloat16", "algorithm.kl_coef": 0.1},
        {"trainer.ranks": 2, "trainer.shard": "full", "lora.rank": 2, "trainer.micro_batch_tokens": 100},
        {"trainer.ranks": 3, "trainer.gradient_bucket_mib": 0.02},
        {"cluster.colocate": True, "sync.every_steps": 2},
        {"sync.max_staleness": 0, "trainer.ranks": 2, "trainer.tensor_parallel": 2},
    ],
    ids=lambda settings: ",".join(settings) or "default",
)
def test_workers_processes_cores_and_resumes_change_no_bit(tmp_path, tiny, settings):
    run = write_run(tmp_path, tiny, trainer={"steps": 10}, run={"deterministic": True})
    troupe("train", run, *sets(settings))
    other = settings | {"run.dir": str(tmp_path / "other"), "sync.bucket_mib": 0.02}
    for command, leg in [
        ("launch", {"trainer.steps": 1, "rollout.workers": 3}),
        ("train", {"trainer.steps": 5, "rollout.workers": 2, "run.threads": 1, "rollout.max_sequences": 5}),
        ("launch", {"rollout.workers": 2, "run.threads": 3, "checkpoint.every_steps": 1, "checkpoint.keep": 1}),
    ]:
        troupe(command, run, *sets(other | leg))
    assert results(tmp_path / "other") == results(tmp_path / "run")


def test_a_hybrid_gives_the_same_bits_with_evictions_and_shared_prefixes(tmp_path):
    rows = [{"prompt": "a shared start " * 7 + str(i) * i} for i in range(10)]
    model = save_model(tmp_path / "model", "qwen3_5_text")
    run = write_run(tmp_path, model, rows, trainer={"steps": 5}, run={"deterministic": True})
    troupe("train", run)
    other = {"run.dir": str(tmp_path / "other"), "rollout.workers": 2, "rollout.kv_cache_mib": 0.2}
    troupe("launch", run, *sets(other | {"trainer.steps": 2}))
    troupe("train", run, *sets(other | {"run.threads": 1}))
    assert results(tmp_path / "other") == results(tmp_path / "run")


def test_each_step_is_sampled_by_the_oldest_published_version_in_the_bound(tmp_path, tiny):
    trainer = {"steps": 8, "optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0}
    sync = {"every_steps": 2, "max_staleness": 2}
    troupe("train", write_run(tmp_path, tiny, trainer=trainer, sync=sync, run={"deterministic": True}))
    used = {
        (row["step"], version) for row in read_lines(tmp_path / "run/rollouts.jsonl") for version in row["versions"]
    }
    assert sorted(used) == list(enumerate([0, 0, 0, 2, 2, 4, 4, 6], 1))
    check_change_in_weights(tiny, tmp_path / "run")


def test_the_fixed_threads_go_by_the_host_with_the_most_trainers(tmp_path, tiny):
    cluster = {"hosts": ["127.0.0.2", "127.0.0.3"], "ssh": stand_in_for_ssh(tmp_path)}
    sections = {"trainer": {"steps": 1, "ranks": 2}, "rollout": {"workers": 2}, "cluster": cluster}
    troupe("launch", write_run(tmp_path, tiny, run={"deterministic": True, "threads": 8}, **sections))
    # The first host has both trainers.
    assert json.loads((tmp_path / "run/config.json").read_text())["trainer"]["threads"] == 3


@pytest.mark.parametrize(
    ("arguments", "restarted"),
    [
        (["--faults", "10"], ["rollout", "trainer"]),
        (["--faults", "20", "--all-roles"], ["chain", "teacher", "trainer"]),
        (["--faults", "12", "--split"], ["rollout", "rollout_follower", "trainer"]),
    ],
    ids=["grpo", "all roles", "split experts"],
)
def test_chaos_changes_no_bit(arguments, restarted):
    command = [sys.executable, ROOT / "scripts/lib/chaos.py", TROUPE, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert re.search("restarts:.* " + ".* ".join(restarted), result.stdout), result.stdout
    steps, learning = map(int, re.search(r"after (\d+) steps, (\d+) of them", result.stdout).groups())
    assert learning > steps / 2

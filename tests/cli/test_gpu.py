"""The command on the simulator's GPUs (tests/simulator), and on a host that has none."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from reference import GENTLE, check_change_in_weights
from support import (
    BACKEND,
    TROUPE,
    json_lines,
    largest_gap,
    load_model,
    read_lines,
    save_model,
    sets,
    troupe,
    write_lines,
    write_run,
)

SHORT = {"rollout": {"max_new_tokens": 4}, "trainer": {"prompts_per_step": 2}, "algorithm": {"group_size": 4}}
SIZES = r"rollout.kv_cache_mib (\d+) \(auto\), rollout.max_sequences (\d+) \(auto\)"


@pytest.fixture(scope="session")
def on_gpus(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def run(*args, simulator="", variables=None, **options):
        env = os.environ | {"TROUPE_SIMULATOR": simulator, "TROUPE_CACHE": str(cache)} | (variables or {})
        return troupe(*args, program=TROUPE.with_name("troupe_simulated"), env=env, **options)

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """With heads that flash attention takes."""
    return save_model(tmp_path_factory.mktemp("model"), "qwen3", head_dim=8, tie_word_embeddings=True)


def events(folder, name):
    return [event for event in read_lines(folder / "run/events.jsonl") if event["event"] == name]


@pytest.mark.parametrize(
    ("command", "simulator", "settings"),
    [
        ("train", "", {"trainer.ranks": 2, "trainer.tensor_parallel": 2}),
        ("train", "single", {"cluster.colocate": True}),
        ("train", "single broken", {}),
        ("launch", "", {"rollout.workers": 3}),
        ("launch", "single ampere host_buckets", {}),
        ("launch", "no_ipc", {}),
    ],
)
def test_a_run_on_gpus_samples_and_trains_what_transformers_does(
    tmp_path, model, on_gpus, command, simulator, settings
):
    run = write_run(tmp_path, model, sync={"max_staleness": 0}, **SHORT)
    arguments = [command, run, *sets(settings | {"model.dtype": "float32"})]
    result = on_gpus(*arguments, "--set", "trainer.steps=2", simulator=simulator)
    assert ("slower code takes its place" in result.stderr) == ("broken" in simulator)
    assert ("another process cannot read the memory of GPU 0" in result.stderr) == ("no_ipc" in simulator)
    on_host = any(word in simulator for word in ("broken", "host_buckets", "no_ipc"))
    assert {event["detail"].split()[-2] for event in events(tmp_path, "device")} == {"host" if on_host else "its"}
    after_two = load_model(tmp_path / "run/final")
    on_gpus(*arguments, simulator=simulator)

    rows = read_lines(tmp_path / "run/rollouts.jsonl")
    assert largest_gap(load_model(model), [row for row in rows if row["step"] == 1]) < 1e-4
    assert largest_gap(after_two, [row for row in rows if row["step"] == 3]) < 1e-4
    assert largest_gap(load_model(model), [row for row in rows if row["step"] == 3]) > 1e-2
    assert max(step["logprob_gap_max"] or 0 for step in read_lines(tmp_path / "run/metrics.jsonl")) < 1e-4


@pytest.mark.parametrize("simulator", ["", "single broken"])
def test_a_hybrid_on_gpus_takes_the_steps_that_transformers_takes(tmp_path, on_gpus, simulator):
    model = save_model(tmp_path / "model", "qwen3_5")
    trainer = GENTLE | {"optimizer": "sgd", "max_grad_norm": 0, "steps": 2, "prompts_per_step": 2}
    rows = [{"prompt": "abcdefg h" * count} for count in (1, 8, 8, 2)]
    run = write_run(tmp_path, model, rows, sync={"max_staleness": 0}, **SHORT | {"trainer": trainer})
    on_gpus("train", run, "--set", "model.dtype=float32", simulator=simulator)
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)
    assert max(step["logprob_gap_max"] for step in read_lines(tmp_path / "run/metrics.jsonl")) < 1e-4


def test_auto_is_bfloat16_on_a_gpu_and_each_role_has_its_own(tmp_path, model, on_gpus):
    run = write_run(tmp_path, model, kernels={"use_tma": True}, **SHORT)
    assert "bfloat16 on GPUs" in on_gpus("check", run).stdout
    on_gpus("launch", run, "--set", "rollout.workers=2", variables={"UCX_TLS": "tcp"})
    assert sorted(event["detail"][:5] for event in events(tmp_path, "device")) == ["GPU 0", "GPU 1", "GPU 2"]
    rows = [row for row in read_lines(tmp_path / "run/rollouts.jsonl") if row["step"] == 1]
    assert 1e-4 < largest_gap(load_model(model), rows) < 0.2


def test_the_cache_takes_what_the_trainer_and_other_programs_leave(tmp_path, model, on_gpus):
    sizes = {}
    for simulator in ("", "single", "single crowded"):
        folder = tmp_path / f"on {simulator}"
        folder.mkdir()
        run = write_run(folder, model, **SHORT)
        said = on_gpus("train", run, "--set", "trainer.steps=1", simulator=simulator).stderr
        assert "each sampler has at most 24 sequences in flight" in said
        assert "evicted" not in said
        [sized] = events(folder, "sized")
        assert sized["max_sequences"] == 1024
        sizes[simulator] = sized["kv_cache_mib"]
    assert 0.89 * 4096 < sizes["single"] < sizes[""] < 0.9 * 4096
    assert sizes["single crowded"] == sizes["single"] - 3072
    assert f"kv_cache_mib {sizes['single']:.0f} (auto)" in on_gpus("check", run, simulator="single").stdout


def test_a_full_cache_warns_once_and_changes_no_result(tmp_path, tiny):
    rollout = {"kv_cache_mib": 0.03, "max_new_tokens": 40, "ignore_eos": True}
    said = troupe("train", write_run(tmp_path, tiny, rollout=rollout, trainer={"steps": 1})).stderr
    assert said.count("sequences are evicted") == 1
    assert largest_gap(load_model(tiny), read_lines(tmp_path / "run/rollouts.jsonl")) < 1e-4


def test_generate_and_logprobs_use_the_gpu(tmp_path, model, on_gpus):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "one", "completion": "two and three"}])
    for command in (["logprobs"], ["generate", "--json", "--max-new-tokens", 5]):
        arguments = [*command, "--model", model, "--data", data]
        assert largest_gap(load_model(model), json_lines(on_gpus(*arguments, "--dtype", "float32").stdout)) < 1e-4
        assert 1e-4 < largest_gap(load_model(model), json_lines(on_gpus(*arguments).stdout)) < 0.2


@pytest.mark.parametrize(
    ("simulator", "settings", "message"),
    [
        ("unusable", {}, "has a GPU that Troupe cannot use: its driver is too old"),
        ("dead", {}, "cannot be used: it has fallen off the bus"),
        ("single ampere", {"kernels.use_tma": True}, "it needs a Hopper GPU"),
        ("single", {"kernels.use_tma": True, "model.dtype": "float32"}, "it needs bfloat16"),
        ("single", {"trainer.ranks": 2}, "each needs its own"),
        ("single", {"rollout.tensor_parallel": 2}, "each rank needs its own GPU"),
        ("", {"kernels.use_tma": "yes"}, 'must be "auto", true or false'),
    ],
)
def test_a_gpu_that_cannot_do_the_run_is_refused_with_the_reason(
    tmp_path, model, on_gpus, simulator, settings, message
):
    for command in ["train"] if simulator == "dead" else ["check", "train"]:
        arguments = [command, write_run(tmp_path, model, **SHORT), *sets(settings)]
        result = on_gpus(*arguments, simulator=simulator, variables={"CUDA_VISIBLE_DEVICES": "0"}, status=2)
        assert message in result.stderr


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "qwen3_moe",
            {
                "trainer.ranks": 2,
                "trainer.expert_parallel": 2,
                "trainer.context_parallel": 2,
                "rollout.tensor_parallel": 2,
            },
        ),
        ("deepseek_v3", {}),
    ],
)
def test_experts_and_split_roles_run_on_gpus(tmp_path, on_gpus, family, settings):
    model = save_model(tmp_path / "model", family, num_hidden_layers=2)
    run = write_run(tmp_path, model, sync={"max_staleness": 0}, **SHORT)
    on_gpus(
        "train",
        run,
        *sets(
            settings
            | {"model.dtype": "float32", "trainer.steps": 2, "trainer.optimizer": "sgd", "trainer.learning_rate": 0.1}
        ),
    )
    assert max(line["logprob_gap_max"] or 0 for line in read_lines(tmp_path / "run/metrics.jsonl")) < 1e-4
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)


LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "num_hidden_layers": 2}


@pytest.mark.parametrize(("family", "shape", "rank"), [("qwen3_moe", {"head_dim": 8}, 0), ("deepseek_v3", LATENT, 8)])
def test_experts_decode_in_graphs_which_give_their_routes(tmp_path, on_gpus, family, shape, rank):
    """The simulator refuses to record a graph that waits for the device."""
    model = save_model(tmp_path / "model", family, moe_intermediate_size=16, **shape)
    run = write_run(tmp_path, model, **SHORT)
    on_gpus("train", run, *sets({"trainer.steps": 1, "run.log_routes": True, "lora.rank": rank}))
    (metrics,) = read_lines(tmp_path / "run/metrics.jsonl")
    assert metrics["routing_mismatch"] < 0.2 and metrics["logprob_gap_mean"] < 0.05
    assert all(max(row["routes"][:-6], default=0) < 12 for row in read_lines(tmp_path / "run/rollouts.jsonl"))


def test_doctor_prints_each_verdict_and_survives_a_damaged_cache(tmp_path, on_gpus):
    cache = {"TROUPE_CACHE": str(tmp_path)}
    said = on_gpus("doctor", simulator="single ampere wrong", variables=cache, status=1).stdout
    verdicts = {line.split()[0]: line.split(maxsplit=1)[1] for line in said.splitlines() if line.startswith("  ")}
    assert verdicts.pop("rope").startswith("FAILED")
    assert verdicts.pop("hopper_head") == "not used: needs compute capability 9.0"
    assert verdicts.pop("grouped_matmul").startswith("not used")
    assert verdicts.pop("cudnn_attention").startswith("not used")
    assert set(verdicts.values()) == {"passed"}
    [cached] = (tmp_path / "gpu-checks").iterdir()
    cached.write_text("{")
    assert on_gpus("doctor", simulator="single ampere wrong", variables=cache, status=1).stdout == said


@pytest.mark.parametrize("part", ["head", "decode", "train"])
def test_the_benchmarks_for_a_gpu_run(model, part, tmp_path):
    arguments = ["small", part, *([] if part == "head" else [model])]
    env = os.environ | {"TROUPE_SIMULATOR": "single", "TROUPE_CACHE": str(tmp_path.parent / "benchmarks")}
    lines = troupe(*arguments, program=TROUPE.with_name("bench_gpu_simulated"), env=env).stdout.splitlines()
    assert len(lines) == (2 if part == "head" else 4)
    assert not [line for line in lines if re.search(r"warning|not used|\b(nan|inf)\b", line)]


def test_a_check_that_is_ended_from_outside_is_not_cached(tmp_path, on_gpus):
    said = on_gpus("doctor", simulator="single ended", variables={"TROUPE_CACHE": str(tmp_path)}, status=1).stdout
    assert "killed by SIGTERM" in said
    assert not list(tmp_path.iterdir())


def test_a_task_of_a_scheduler_takes_the_gpu_of_its_number_on_the_host(tmp_path, model, on_gpus):
    run = write_run(tmp_path, model, **SHORT)
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    tasks = [job | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, job | {"SLURM_PROCID": "1", "SLURM_LOCALID": "3"}]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda task: on_gpus("worker", run, variables=task), tasks))
    gpus = {event["role"]: event["detail"][:5] for event in events(tmp_path, "device")}
    assert gpus == {"trainer": "GPU 0", "rollout": "GPU 3"}


def test_a_run_of_the_cpu_can_be_planned_for_gpus(tmp_path, tiny):
    run = write_run(tmp_path, tiny)
    troupe("train", run)
    said = troupe("check", run, "--device-gib", 80).stdout
    assert "fits in 90% of a device of 80.0 GiB" in said
    assert "bfloat16 on GPUs" in said
    alone, sequences = map(int, re.search(SIZES, said).groups())
    assert 0.89 * 81920 < alone < 0.9 * 81920
    assert sequences == 1024
    assert int(re.search(SIZES, troupe("check", run, "--device-gib", 80, "--gpus", 1).stdout)[1]) < alone


def test_without_a_gpu_cuda_is_refused_before_anything_is_written(tmp_path, tiny):
    run = write_run(tmp_path, tiny)
    assert "Give --device-gib" in troupe("check", run, "--set", "model.device=cuda").stdout
    for command in ("train", "launch"):
        said = troupe(command, run, "--set", "model.device=cuda", status=2).stderr
        assert "has no GPU that Troupe can use" in said
        assert ("TROUPE_BACKEND=cuda" in said) == (BACKEND == "cpu")
    assert not (tmp_path / "run").exists()
    said = troupe("doctor").stdout
    assert "tcp/lo" in said
    assert "none: " in said

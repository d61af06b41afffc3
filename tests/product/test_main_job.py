"""The main job on the device that TROUPE_DEVICE names.

scripts/gpu-check runs each test by itself against the wheel, and takes the lines that start with "= " into its table.
scripts/test runs them on the simulator.
"""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jobs
import pyarrow.parquet
import pytest
import support
from jobs import ENDLESS, Job, events_of
from reference import check_change_in_weights
from support import ROOT, largest_gap, load_model, read_lines, save_model, sets, troupe, write_run

DEVICE = os.environ.get("TROUPE_DEVICE", "cuda")
SGD = {"optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "prompts_per_step": 2}
# A test with this mark would take the simulator minutes, or has nothing to run there.
of_the_wheel = pytest.mark.skipif("TROUPE_GPU_TESTS" not in os.environ, reason="scripts/gpu-check runs it")


@pytest.fixture(autouse=True)
def program(monkeypatch, tmp_path_factory):
    """The simulator, unless scripts/gpu-check has named the wheel's command."""
    if "TROUPE_PROGRAM" in os.environ:
        return
    for module in (support, jobs):
        monkeypatch.setattr(module, "TROUPE", module.TROUPE.with_name("troupe_simulated"))
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("TROUPE_SIMULATOR", "single")
    monkeypatch.setenv("TROUPE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """With heads that flash attention takes, and a width that the Hopper kernel does."""
    return save_model(tmp_path_factory.mktemp("model"), "qwen3", head_dim=8, tie_word_embeddings=True)


def report(text):
    print(f"\n= {text}")


def short_run(folder, model, dtype="float32", **sections):
    base = {"trainer": SGD, "sync": {"max_staleness": 0}, "rollout": {"max_new_tokens": 6}}
    run = write_run(folder, model, **{name: base.get(name, {}) | sections.get(name, {}) for name in base | sections})
    return [run, *sets({"model.device": DEVICE, "model.dtype": dtype})]


def check_devices(folder):
    """Each role must have had a GPU with all its kernels. Returns where their buckets were."""
    assert not [event for event in events_of(folder, "warning") if "slower" in event["detail"]]
    devices = events_of(folder, "device")
    assert {event["role"] for event in devices} == ({"trainer", "rollout"} if DEVICE == "cuda" else set())
    return "device" if devices and all("in its memory" in event["detail"] for event in devices) else "host"


@pytest.mark.parametrize("command", ["train", "launch"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sgd_steps_are_those_of_transformers(tmp_path, model, command, dtype):
    # Rounding to 8 bits leaves a few per cent in a gradient. Small steps keep that from growing.
    rate, tolerance, slack = (0.5, 1e-3, 1) if dtype == "float32" else (0.02, 0.1, 200)
    troupe(command, *short_run(tmp_path, model, dtype, trainer={"learning_rate": rate}))
    folder = tmp_path / "run"
    error = check_change_in_weights(model, folder, folder / "checkpoints/step_3/model", tolerance, slack)
    gap = max(step["logprob_gap_max"] or 0 for step in read_lines(folder / "metrics.jsonl"))
    buckets = check_devices(folder)
    report(f"{dtype}: the update is off by {error:.1e}, a log-prob by {gap:.1e}; buckets in {buckets} memory")
    assert gap < (1e-3 if dtype == "float32" else 0.3)
    assert buckets == ("device" if DEVICE == "cuda" else "host")


@of_the_wheel
def test_the_offline_example_learns(tmp_path):
    troupe("train", ROOT / "examples/offline.json", *sets({"run.dir": str(tmp_path), "model.device": DEVICE}))
    before, *_, after = (line["reward_mean"] for line in read_lines(tmp_path / "validation.jsonl"))
    report(f"the held-out reward rises from {before:.2f} to {after:.2f}")
    check_devices(tmp_path)
    assert after > before + 0.4


@of_the_wheel
def test_the_compiled_tests_pass():
    program = os.environ["TROUPE_GPU_TESTS"]
    names = subprocess.check_output([program, "--list-tests", "--verbosity", "quiet"], text=True).splitlines()

    def run(name):
        """In a process of its own, so that a fault fails only this test. Catch2 ends with status 4 if it skips."""
        result = subprocess.run(
            ["timeout", "--foreground", "-k", "5", "90", program, name.replace(",", r"\,")],
            capture_output=True,
            text=True,
        )
        verdict = {0: "passed", 4: "skipped"}.get(result.returncode, "FAILED")
        print(f"{verdict}: {name}", *([result.stdout, result.stderr] if verdict == "FAILED" else []), sep="\n")
        return verdict

    # The first one checks the kernels, and the others find its verdicts in the cache.
    with ThreadPoolExecutor(4) as pool:
        verdicts = [run(names[0]), *pool.map(run, names[1:])]
    report(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in ("passed", "skipped", "FAILED")))
    assert "FAILED" not in verdicts
    assert verdicts.count("passed") > (len(names) // 2 if DEVICE == "cuda" else 0)


def test_colocated_roles_free_the_device_for_each_other(tmp_path):
    # The weights have to show beside cuBLAS's workspaces, which stay.
    width = 2048 if "TROUPE_GPU_TESTS" in os.environ else 256
    model = save_model(tmp_path / "model", "qwen3", head_dim=8, hidden_size=width, intermediate_size=2 * width)
    weights_mib = (model / "model.safetensors").stat().st_size / 2**20
    sections = {"cluster": {"colocate": True}, "trainer": {"learning_rate": 1e-4, "prompts_per_step": 1}}
    troupe("launch", *short_run(tmp_path, model, rollout={"max_new_tokens": 3}, **sections))
    check_devices(tmp_path / "run")
    figure = "device_memory_mib" if DEVICE == "cuda" else "memory_mib"
    for role, state in (("trainer", "resident"), ("rollout", "generating")):
        # After the first turn, what a role keeps for good is in both figures.
        working = min(event[figure] for event in events_of(tmp_path / "run", state, role=role)[1:])
        resting = min(event[figure] for event in events_of(tmp_path / "run", "offloaded", role=role)[1:])
        report(f"{role}: {working:.0f} MiB at work and {resting:.0f} offloaded, with weights of {weights_mib:.0f}")
        assert working - resting > 0.5 * weights_mib


def test_a_killed_sampler_is_replaced(tmp_path, model):
    with Job("launch", *short_run(tmp_path, model, trainer=ENDLESS | {"learning_rate": 0.02})) as job:
        job.train(2)
        first = job.pid("rollout", 0)
        os.kill(first, signal.SIGKILL)
        job.wait_for(lambda: job.pid("rollout", 0) != first)
        job.train(3)
        job.process.terminate()
        assert job.wait() == 143
    assert job.saved_step() == job.steps()
    check_devices(job.folder)
    assert len({event["kv_cache_mib"] for event in job.events("sized")}) == (1 if DEVICE == "cuda" else 0)
    gap = max(step["logprob_gap_max"] or 0 for step in read_lines(job.folder / "metrics.jsonl"))
    report(f"{job.steps()} steps, in which a log-prob is off by {gap:.1e}")
    assert gap < 1e-3


def test_a_run_on_parquet_rows_resumes_with_the_weights_and_the_moments(tmp_path, model):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [f"row {i}" for i in range(10)]}), tmp_path / "rows.parquet")
    adam = {"optimizer": "adamw", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "steps": 4}
    arguments = short_run(tmp_path, model, trainer=adam, data={"train": "rows.parquet"})
    troupe("train", *arguments, "--set", "trainer.steps=2")
    after_two = load_model(tmp_path / "run/final")
    assert "resuming after step 2" in troupe("train", *arguments).stderr
    check_devices(tmp_path / "run")
    rows = [row for row in read_lines(tmp_path / "run/rollouts.jsonl") if row["step"] == 3]
    assert largest_gap(after_two, rows) < 1e-3
    report(f"the update of four steps is off by {check_change_in_weights(model, tmp_path / 'run'):.1e}")

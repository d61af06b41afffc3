"""`troupe.train` in Python, with the built command on PATH."""

import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request

import nbclient
import nbformat
import numpy as np
import pytest
import troupe
from jobs import wait_until
from support import ROOT, TROUPE, load_model, write_run


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{TROUPE.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.setenv("TROUPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def config_for(tmp_path, model, **sections):
    config = json.loads(write_run(tmp_path, model, **sections).read_text())
    del config["reward"], config["run"]
    return config


def paying(amount):
    return lambda completions: [amount * (len(text) % 2) for text in completions]


def test_a_dict_and_a_closure_train_and_resume(tmp_path, tiny, capsys):
    config = config_for(tmp_path, tiny)
    config["model"]["path"] = tiny
    result = troupe.train(config, reward=paying(10))
    assert (result.run_dir, result.step, result.model) == (tmp_path / "runs/run", 3, tmp_path / "runs/run/final")
    assert [line["step"] for line in result.metrics] == [1, 2, 3] and max(
        line["reward_mean"] for line in result.metrics
    ) > 1
    load_model(result.model)
    assert "trained model" in capsys.readouterr().err and not list(tmp_path.glob(".config*"))

    config["trainer"]["steps"] = 4
    with pytest.raises(troupe.InputError, match=r"(?s)(?=.*reward\.path)(?=.*allow_changes=True)"):
        troupe.train(config, reward=paying(20))
    assert troupe.train(config, reward=paying(10)).metrics[:3] == result.metrics
    config["trainer"]["steps"] = 5
    assert troupe.train(config, reward=paying(20), allow_changes=True, launch=True).step == 5


def test_a_callable_replaces_the_parts_of_a_reward_and_a_null_folder_is_the_default(tmp_path, tiny):
    config = config_for(tmp_path, tiny) | {
        "reward": {"parts": [{"type": "regex", "pattern": "a"}]},
        "run": {"dir": None},
    }
    result = troupe.train(config, reward=lambda solution_str: 0.25)
    assert result.run_dir == tmp_path / "runs/run" and {line["reward_mean"] for line in result.metrics} == {0.25}


def test_a_callable_comes_from_the_module_that_the_caller_sees(tmp_path, tiny, monkeypatch):
    for folder, score in (("old", 1), ("new", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "twice_there.py").write_text(f"def score(solution_str):\n    return {score}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"))
    monkeypatch.syspath_prepend(tmp_path / "new")
    config = config_for(tmp_path, tiny)
    config["trainer"]["steps"] = np.int64(1)
    (metrics,) = troupe.train(config, reward=importlib.import_module("twice_there").score).metrics
    assert metrics["reward_mean"] == 2


def test_an_agent_plays_the_run_of_a_file(tmp_path, tiny):
    def play(base_url, api_key):
        body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 4})
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{base_url}/chat/completions", body.encode(), headers)
        ) as reply:
            return json.load(reply)["usage"]["completion_tokens"]

    run = write_run(tmp_path, tiny, reward={"type": None, "pattern": None}, trainer={"steps": 1}, agent={"workers": 1})
    (metrics,) = troupe.train(run, agent=play).metrics
    assert metrics["reward_mean"] == metrics["completion_tokens"] / metrics["samples"] > 1


def test_faults_come_as_exceptions_that_name_them(tmp_path, tiny):
    config = config_for(tmp_path, tiny, trainer={"stepz": 1, "steps": -1})
    with pytest.raises(
        troupe.InputError, match=r"(?s)(?=.*config: unknown key .trainer\.stepz)(?=.*trainer\.steps is -1)"
    ):
        troupe.train(config, reward=paying(1))
    lock = threading.Lock()
    with pytest.raises(TypeError, match="the reward cannot be pickled"):
        troupe.train(config, reward=lambda solution_str: lock.locked())
    with pytest.raises(troupe.RunError, match="ZeroDivisionError"):
        troupe.train(config_for(tmp_path, tiny) | {"reward": {"retries": 0}}, reward=lambda solution_str: 1 / 0)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_an_interrupt_saves_the_run(tmp_path, tiny, send):
    write_run(tmp_path, tiny, trainer={"steps": 10**6})
    script = "import troupe\ntry: troupe.train('run.json')\n"
    script += "except troupe.Interrupted as stop: print(stop.result.step, stop.result.model)"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "start_new_session": True}
    # A test that runs in the background would pass on that it ignores the signal.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, "-c", script], **options) as child:
        try:
            metrics = tmp_path / "run/metrics.jsonl"
            wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 1)
            send(child.pid, signal.SIGINT)
            step, model = child.communicate(timeout=120)[0].split()
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    assert int(step) > 1 and model == "None" and (tmp_path / f"run/checkpoints/step_{step}").exists()


def test_the_example_notebook_learns_and_a_new_kernel_resumes_it(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/tiny-model", tmp_path / "tiny-model")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    def printed():
        notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
        nbclient.NotebookClient(notebook, timeout=600).execute()
        return "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))

    first = printed()
    rise = re.search(r"rose from (\S+) to (\S+)\.\n", first)
    assert float(rise[2]) > float(rise[1]) + 0.1 and "step 30" in first
    again = printed()
    assert rise[0] in again and "step 30" not in again

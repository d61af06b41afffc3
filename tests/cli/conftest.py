import json
import os
import signal
import subprocess

import pytest
from support import ROOT, TROUPE, save_model

os.environ["UCX_NET_DEVICES"] = "lo"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# Under nohup the commands would inherit an ignored hang-up. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
pytest.register_assert_rewrite("reference", "jobs")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def clients_python():
    """Returns the interpreter that has the real chat clients, and keeps those from calling anywhere else."""
    os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_TELEMETRY="False", OPENAI_AGENTS_DISABLE_TRACING="1")
    command = ["bash", "-c", 'source "$0" && environment clients', ROOT / "scripts/lib/environment.sh"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip() + "/bin/python"


@pytest.fixture(scope="session")
def hub_model(tmp_path_factory):
    """Fetches a model by name into the standard cache, or skips the test if the hub cannot give it."""

    def fetch(name):
        run = tmp_path_factory.mktemp("fetch") / "run.json"
        run.write_text(json.dumps({"model": {"path": name}, "data": {"task": "pick_word"}}))
        result = subprocess.run([TROUPE, "fetch", run], capture_output=True, text=True)
        if result.returncode == 2 or "cannot reach" in result.stderr:
            pytest.skip(f"needs {name} from the hub: {result.stderr.strip()}")
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return fetch

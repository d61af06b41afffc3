"""Agent frameworks, trained through the gateway. scripts/agent-check installs them and runs this."""

import os
from pathlib import Path

import pytest
from callers import TEMPLATES, hermes, save_caller
from reference import SGD, check_change_in_weights
from support import edit_json, read_lines, troupe, write_run

HERE, PROGRAMS = Path(__file__).parent, Path(os.environ["TROUPE_HARNESSES"]) / "bin"
QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "MSWEA_SILENT_STARTUP": "1"}


@pytest.fixture
def train(tmp_path):
    """Takes one step in a scratch home, checks it against transformers, and returns its episodes."""

    def run(model, rows, agent):
        trainer = SGD | {"steps": 1, "prompts_per_step": len(rows), "learning_rate": 0.1}
        sections = {"reward": {"type": None, "pattern": None}, "algorithm": {"group_size": 6}, "trainer": trainer}
        file = write_run(
            tmp_path, model, rows, agent=agent | {"workers": 2}, rollout={"max_new_tokens": 200}, **sections
        )
        variables = os.environ | QUIET | {"HOME": str(tmp_path), "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
        assert "left out" not in (printed := troupe("train", file, env=variables, cwd=tmp_path).stderr), printed
        check_change_in_weights(model, tmp_path / "run")
        return read_lines(tmp_path / "run/rollouts.jsonl")

    return run


def test_mini_swe_agent(tmp_path, train):
    # These two commands are all that the model can give.
    calls = [hermes("bash", command=one) for one in ("touch done", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    model = save_caller(tmp_path / "model", calls, (TEMPLATES / "qwen2_5.jinja").read_text())
    edit_json(model / "config.json", max_position_embeddings=16384)
    agent = {"command": [str(PROGRAMS / "python"), str(HERE / "swe_agent.py")]}
    episodes = train(model, [{"task": "Make the file done."}], agent)
    assert {one["reward"] for one in episodes} == {0, 1} and any(one["reward/submitted"] for one in episodes)
    assert any("returncode" in turn["context"] for one in episodes for turn in one["turns"][1:])


def test_verifiers(tmp_path, train):
    model = save_caller(tmp_path / "model", ["y"], (TEMPLATES / "qwen2_5.jinja").read_text())
    rows = [{"client": client, "model": str(model)} for client in ("eval", "train")]
    episodes = train(model, rows, {"path": str(HERE / "verifiers_agent.py"), "interpreter": str(PROGRAMS / "python")})
    assert {(one["row"], one["episode/turns"]) for one in episodes} == {(0, 2), (1, 2)}
    assert all(one["reward"] == sum(turn["text"].count("x") for turn in one["turns"]) for one in episodes)

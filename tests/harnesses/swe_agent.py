"""A program that gives mini-swe-agent one row, in a folder of its own."""

import json
import sys
import tempfile
from pathlib import Path

from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

with tempfile.TemporaryDirectory() as folder:
    config = get_config_from_spec("mini")
    model = LitellmModel(**config["model"] | {"model_name": "openai/policy", "cost_tracking": "ignore_errors"})
    agent = DefaultAgent(model, LocalEnvironment(cwd=folder), **config["agent"] | {"step_limit": 6})
    result = agent.run(json.load(sys.stdin)["task"])
    print(json.dumps({"score": Path(folder, "done").exists(), "submitted": result["exit_status"] == "Submitted"}))

"""What rewards and tools in verl's and TRL's signatures are given, and what the figures say when they fail."""

import json
import re
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from jobs import events_of
from support import read_lines, sets, troupe, write_reward, write_run
from test_tools import hermes, outputs, samples_of, save_caller, write_tools
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

ONE_STEP = {"steps": 1}


def test_the_stop_string_special_tokens_and_a_single_turn(tmp_path, tiny):
    source = """
        def compute_score(solution_str, extra_info):
            assert (extra_info["num_turns"], extra_info["tool_rewards"]) == (2, [])
            return {"score": len(solution_str), "stop": solution_str[-1:] in "aeiou", "tags": solution_str.count("<s>")}
    """
    parts = [{"type": "python", "name": "plain"}, {"type": "python", "name": "kept", "keep_special_tokens": True}]
    reward = write_reward(tmp_path, source, type=None, parts=parts)
    rollout = {"stop": list("aeiou"), "max_new_tokens": 200}
    troupe(
        "train", write_run(tmp_path, tiny, reward=reward, rollout=rollout, trainer=ONE_STEP | {"prompts_per_step": 10})
    )
    samples = samples_of(tmp_path)
    stopped = [sample for sample in samples if sample["stop"] == "stop_string"]
    assert stopped and all(one["reward/plain/stop"] and one["reward/kept/stop"] for one in stopped)
    assert all(one["reward/plain"] == len(one["text"]) + 1 for one in stopped)
    assert [one["reward/kept/tags"] for one in samples] == [one["completion_ids"].count(256) for one in samples]
    assert sum(one["reward/kept/tags"] for one in samples) > 0 == sum(one["reward/plain/tags"] for one in samples)


def test_a_reward_factory_of_trl_takes_the_kwargs(tmp_path, tiny):
    reward = {"type": "python", "pattern": None, "module": "trl.rewards", "function": "get_soft_overlong_punishment"}
    reward |= {
        "kwargs": {"max_completion_len": 20, "soft_punish_cache": 10},
        "interpreter": sys.executable,
        "workers": 1,
    }
    troupe("train", write_run(tmp_path, tiny, reward=reward, trainer=ONE_STEP))
    for sample in samples_of(tmp_path):
        assert sample["reward"] == pytest.approx(min(0, (10 - len(sample["completion_ids"])) / 10))


def test_a_run_uses_one_version_of_its_reward_and_a_resume_notices_another(tmp_path, tiny):
    (tmp_path / "neighbour.py").write_text("BONUS = 0")
    source = """
        import os, pathlib

        def compute_score(solution_str):
            here = pathlib.Path(__file__)
            if not here.with_name("edited").exists():
                here.with_name("edited").touch()
                here.with_name("neighbour.py").write_text("BONUS = 100")
                here.write_text(here.read_text().replace("% 2", "% 2 + 10"))
                os._exit(1)
            from neighbour import BONUS
            return len(solution_str) % 2 + BONUS
    """
    run = write_run(tmp_path, tiny, reward=write_reward(tmp_path, source, workers=1), trainer=ONE_STEP)
    troupe("train", run)
    assert events_of(tmp_path / "run", "lost") and {sample["reward"] for sample in samples_of(tmp_path)} == {0, 1}
    said = troupe("train", run, "--set", "trainer.steps=2", status=2).stderr
    assert "reward: reward.py has changed" in said and "reward: neighbour.py has changed" in said
    troupe("train", run, "--set", "trainer.steps=2", "--allow-changes")
    assert samples_of(tmp_path)[-1]["reward"] >= 110


def test_a_program_that_is_edited_is_not_started_again(tmp_path, tiny):
    (tmp_path / "score.py").write_text("import sys\nopen(sys.argv[0], 'a').write('# edited')\n")
    reward = {"type": "program", "pattern": None, "command": [sys.executable, "score.py"]}
    assert "score.py has changed" in troupe("train", write_run(tmp_path, tiny, reward=reward), status=1).stderr


def test_a_trl_reward_gets_lists_numpy_values_and_properties(tmp_path):
    tools = """
        import numpy

        class Table:
            limit = 3

            def reset(self, **row):
                self.seen, self.counts, self.best = numpy.zeros(2), {1: 2}, numpy.float32(0.5)

            @property
            def total(self):
                return int(self.seen.sum())

            def query(self):
                self.seen += 1
                return [("a", numpy.int64(1))]
    """
    source = """
        def compute_score(completions, environments):
            for messages, table in zip(completions, environments):
                results = [message["content"] for message in messages if message["role"] == "tool"]
                assert all(result == [["a", 1]] for result in results)
                assert (table.limit, table.counts, table.best) == (3, {1: 2}, 0.5)
                assert table.total == 2 * table.seen.max() >= 2 * len(results)
            return [table.total for table in environments]
    """
    model = save_caller(tmp_path / "model", [hermes("query")])
    reward = write_reward(tmp_path, source, interpreter=sys.executable)
    troupe("train", write_tools(tmp_path, model, tools, "Table", tools={"interpreter": sys.executable}, reward=reward))
    assert max(sample["reward"] for sample in samples_of(tmp_path)) >= 2


def test_a_tool_of_verl_gets_agent_data(tmp_path):
    tools = """
        class Peek:
            def __init__(self, config, schema): pass
            async def create(self, instance_id, **kwargs): return instance_id
            async def execute(self, instance_id, parameters, **kwargs):
                data = kwargs["agent_data"]
                data.extra_fields["peeked"] = True
                return f"{data.messages[0]['content']} {data.messages[-1]['role']}", 0.0, {}
    """
    source = "def compute_score(solution_str, extra_info): return extra_info.get('peeked', False)"
    model = save_caller(tmp_path / "model", [hermes("peek")])
    entry = {"name": "Peek", "schema": {"name": "peek"}}
    troupe("train", write_tools(tmp_path, model, tools, [entry], reward=write_reward(tmp_path, source)))
    called = [sample for sample in samples_of(tmp_path) if outputs(sample)]
    assert called and all(set(outputs(one)) == {f"row {one['row']} assistant"} and one["reward"] for one in called)


def test_schemas_are_those_of_transformers(tmp_path):
    source = """
        import enum

        class Size(enum.Enum):
            SMALL, LARGE = "s", "l"

        def find(unit: str, point: tuple[int, float], size: Size, many: list | tuple = ()) -> Exception:
            '''Finds a place.

            Note:
                It is slow.

            Args:
                unit (str): The unit. (choices: ["km", " mi"])
                point: Where to start.
                    hint: any will do
                size: How large.
                many: Others.

            Example:
                find("km")
            '''

        def count(word: str) -> dict[str, int]:
            '''Counts.

            Args:
                word: What.

            Returns:
                The counts.

            Examples:
                >>> count("a")
            Raises:
                Nothing.
            '''
    """
    scope = {}
    exec(textwrap.dedent(source), scope)
    template = "{{ tools | tojson }}\n{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    model = save_caller(tmp_path / "model", ["y"], template)
    troupe("train", write_tools(tmp_path, model, source, ["find", "count"], tools={"interpreter": sys.executable}))
    shown = samples_of(tmp_path)[0]["prompt"].split("\n")[0]
    assert shown == json.dumps([get_json_schema(scope[name]) for name in ("find", "count")])


def test_an_episode_never_spans_two_instances_that_differ(tmp_path):
    tools = """
        import os, pathlib, uuid

        class Game:
            def reset(self, **row):
                self.secret, self.calls = uuid.uuid4().hex[:4], 0

            def look(self):
                self.calls += 1
                mark = pathlib.Path(__file__).with_name("crashed")
                if self.calls == 3 and not mark.exists():
                    mark.touch()
                    os._exit(1)
                return self.secret
    """
    model = save_caller(tmp_path / "model", [hermes("look")])
    troupe("train", write_tools(tmp_path, model, tools, "Game", tools={"workers": 1}))
    samples = samples_of(tmp_path)
    assert events_of(tmp_path / "run", "lost") and max(len(outputs(sample)) for sample in samples) >= 3
    assert all(len(set(outputs(sample))) <= 1 and sample["reward"] is not None for sample in samples)
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["logprob_gap_max"] < 1e-4
    tokenizer = AutoTokenizer.from_pretrained(model)
    for sample in samples:
        assert re.findall("tool: (....)", tokenizer.decode(sample["completion_ids"])) == outputs(sample)


def test_tools_that_always_fail_stop_the_run_with_the_first_cause(tmp_path):
    model = save_caller(tmp_path / "model", [hermes("ask")])
    run = write_tools(tmp_path, model, "def ask(): raise KeyError('API_KEY')", "ask", trainer={"steps": 100})
    said = troupe("train", run, status=1).stderr
    assert "warning: the last 16 calls of the tools have failed" in said
    assert "calls of the tools have failed" in said.splitlines()[-1] and "API_KEY" in said.splitlines()[-1]
    assert "of the tools&#39; calls failed" in (tmp_path / "run/report.html").read_text()


def test_a_reward_that_never_scores_stops_the_run(tmp_path, tiny):
    reward = write_reward(tmp_path, "def compute_score(solution_str): return None", retries=1)
    run = write_run(tmp_path, tiny, reward=reward, trainer={"steps": 100, "prompts_per_step": 10})
    assert re.search(r"no score.* row \d+ got no number", troupe("train", run, status=1).stderr)


def test_a_score_beside_an_error_is_not_trained(tmp_path, tiny):
    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"score": 0, "error": "quota"}')

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        reward = {"type": "http", "pattern": None, "url": f"http://127.0.0.1:{server.server_port}", "retries": 1}
        said = troupe("train", write_run(tmp_path, tiny, reward=reward | {"concurrency": 2}), status=1).stderr
        server.shutdown()
    assert "quota" in said.splitlines()[-1]
    assert not read_lines(tmp_path / "run/metrics.jsonl")


def test_a_pass_says_what_was_scored_and_a_thin_one_is_never_the_best(tmp_path, tiny):
    source = """
        def compute_score(completions, trainer_state, held, data_source):
            if not held[0]:
                return [len(text) % 2 for text in completions]
            if trainer_state.global_step == 1:
                return [1 if held[0] == 1 else None] * len(completions)
            return [{"score": 0.5} | ({"acc": 1} if data_source[0] == "a" else {})] * len(completions)
    """
    held_out = [{"prompt": "x", "held": i, "data_source": "ab"[i % 2]} for i in range(1, 11)]
    (tmp_path / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    validation = {"every_steps": 1, "keep_best": True, "pass_figure": "acc", "samples": 2}
    sections = {
        "validation": validation,
        "data": {"validation": "held.jsonl"},
        "reward": write_reward(tmp_path, source, retries=1),
    }
    run = write_run(tmp_path, tiny, [{"prompt": "y", "held": 0, "data_source": "a"}], **sections)
    result = troupe("train", run, *sets({"checkpoint.keep": 1}))
    assert "1.00 (2 of 20 samples scored)" in result.stderr
    assert "5 of 10 held-out prompts have no sample with the figure" in result.stderr
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step_2", "step_3"]
    last = read_lines(tmp_path / "run/validation.jsonl")[-1]
    assert (last["pass_at"]["1"], last["judged_prompts"], last["by_source"]["b"]["pass_at"]["1"]) == (1, 5, None)

"""The user's own rewards: how they are called, and what becomes of their results."""

import json
import os
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from jobs import events_of
from support import read_lines, troupe, write_reward, write_run

CHAT = [{"role": "user", "content": "hi"}]
ONE_STEP = {"trainer": {"steps": 1}, "algorithm": {"group_size": 4}}


def train(folder, model, reward, rows=None, status=0, **sections):
    result = troupe("train", write_run(folder, model, rows, reward=reward, **ONE_STEP | sections), status=status)
    return result, read_lines(folder / "run/rollouts.jsonl"), read_lines(folder / "run/metrics.jsonl")


def test_verl_signature_gets_the_row_as_written(tmp_path, tiny):
    answers = ["007", "1.0", 7, 98765432109876543210]
    rows = [
        {"prompt": CHAT, "answer": answer, "data_source": f"set{i}", "extra_info": {"index": i}, "score": 9, "level": i}
        for i, answer in enumerate(answers)
    ]
    (tmp_path / "neighbour.py").write_text(f"ANSWERS = {answers!r}")
    source = """
        import asyncio, signal, sys
        from neighbour import ANSWERS
        print("loading", end="")

        def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=1.0, scale=1, **columns):
            i = extra_info["index"]
            assert (data_source, repr(ground_truth), columns["level"], score) == (f"set{i}", repr(ANSWERS[i]), i, 1.0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # only the main thread may
            asyncio.run(asyncio.sleep(0))
            print('{"id": 1, "score": 99}\\x1b[2J', sys.stdin.read())
            return {"score": scale * len(solution_str), "acc": i == 0, "pred": "7"}
    """
    result, samples, (metrics,) = train(tmp_path, tiny, write_reward(tmp_path, source, kwargs={"scale": 3}), rows)
    assert [sample["reward"] for sample in samples] == [3 * len(sample["text"]) for sample in samples]
    assert [sample["reward/acc"] for sample in samples] == [sample["row"] == 0 for sample in samples]
    assert metrics["reward/acc"] == 0.25 and "reward/pred" not in metrics
    assert '"score": 99' in result.stderr and "\x1b" not in result.stderr
    assert events_of(tmp_path / "run", "output", role="reward")


def test_trl_functions_are_summed_and_routed(tmp_path, tiny):
    rows = [{"prompt": CHAT if i % 2 else "text", "data_source": "ab"[i % 2], "number": i} for i in range(4)]
    source = """
        def length(prompts, completions, completion_ids, number, trainer_state, log_metric, **kwargs):
            assert trainer_state.global_step == 0 and len(prompts) == len(number) == 4
            assert prompts[0] == ([{"role": "user", "content": "hi"}] if number[0] % 2 else "text")
            log_metric("ids", len(completion_ids[0]))
            return [len(one[0]["content"] if number[0] % 2 else one) for one in completions]

        async def declines(completions, number):
            return [None if value < 2 else 10 for value in number]

        def batch(data_sources, solution_strs, ground_truths, extra_infos):
            return ({"score": info["number"]} for info in extra_infos)
    """
    parts = [
        {"function": "length", "weight": 0.5},
        {"function": "declines", "name": "late"},
        {"path": None, "module": "reward", "function": "batch", "data_source": "b", "weight": -1},
    ]
    _, samples, (metrics,) = train(tmp_path, tiny, write_reward(tmp_path, source, parts=parts, workers=1), rows)
    assert len(samples) == 16
    for sample in samples:
        row = sample["row"]
        assert sample["reward"] == 0.5 * len(sample["text"]) + 10 * (row >= 2) - row * (row % 2)
        assert sample["reward/length/ids"] == len(samples[samples.index(sample) // 4 * 4]["completion_ids"])
    assert (metrics["reward/late"], metrics["reward/batch"]) == (10, 2)
    assert len({event["rank"] for event in events_of(tmp_path / "run", "joined", role="reward")}) == 3


@pytest.mark.parametrize("prompt", [{"prompt_field": "question"}, {"prompt_template": "{word}?"}])
def test_a_trl_function_sees_the_prompt_and_answer_that_the_settings_make(tmp_path, tiny, prompt):
    (tmp_path / "colorsys.py").write_text("raise ImportError('a neighbour hides an installed module')")
    source = """
        import colorsys

        def compute_score(prompts, completions, ground_truth, trainer_state):
            assert prompts[0] == [{"role": "system", "content": "be brief"}, {"role": "user", "content": "why?"}]
            assert (ground_truth[0], trainer_state.max_steps) == ("7", 2)
            return [len(one[0]["content"]) for one in completions]
    """
    data = prompt | {"system_prompt": "be brief", "answer_pattern": "#### (.*)"}
    rows, trainer = [{"question": "why?", "word": "why", "answer": "so #### 7"}] * 8, {"steps": None, "epochs": 1}
    _, samples, _ = train(tmp_path, tiny, write_reward(tmp_path, source), rows, data=data, trainer=trainer)
    assert [sample["reward"] for sample in samples] == [len(sample["text"]) for sample in samples]


@pytest.mark.parametrize("nothing", ["None", "float('nan')", "float('inf')"])
def test_a_reward_that_is_no_number_is_left_out(tmp_path, tiny, nothing):
    reward = write_reward(tmp_path, f"def compute_score(completions): return [1, 0, {nothing}, True]")
    _, samples, (metrics,) = train(tmp_path, tiny, reward)
    deviation = (1 / 3) ** 0.5 + 1e-6
    expected = [1 / 3 / deviation, -2 / 3 / deviation, 0, 1 / 3 / deviation]
    assert [sample["advantage"] for sample in samples[:4]] == pytest.approx(expected)
    assert samples[2]["reward"] is None and not any(samples[2]["loss_mask"])
    assert metrics["unscored_samples"] == 4


def test_async_calls_share_a_process_and_time_out_alone(tmp_path, tiny):
    source = """
        import asyncio
        all_here, calls = asyncio.Event(), []

        async def compute_score(solution_str):
            calls.append(solution_str)
            if len(calls) == 16:
                all_here.set()
                await asyncio.sleep(600)
            await all_here.wait()
            return 1
    """
    reward = write_reward(tmp_path, source, workers=1, timeout_seconds=3, timeout_score=-1)
    _, samples, (metrics,) = train(tmp_path, tiny, reward)
    assert Counter(sample["reward"] for sample in samples) == {1: 15, -1: 1}
    assert (metrics["timed_out_samples"], metrics["unscored_samples"]) == (1, 0)
    assert not events_of(tmp_path / "run", "lost")


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("import no_such_module", {}, ['reward.py", line 1', "No module named", "reward.interpreter"]),
        ("def score(solution_str): return 1", {}, ["has no compute_score. It has: score"]),
        ("def compute_score(a, b): return 1", {}, ["takes (a, b)", "solution_str"]),
        ("def compute_score(solution_str): return '1'", {}, ["row ", "returned '1'"]),
        ("def compute_score(completions): return [1]", {}, ["1 scores for 2 completions"]),
        ("def compute_score(completions, solution): return solution", {}, ["'solution'"]),
        ("def compute_score(solution_str): return 1 / 0", {}, ["return 1 / 0", "ZeroDivisionError"]),
        ("", {"interpreter": "venv/bin/python"}, ["/venv/bin/python: it is missing"]),
    ],
)
def test_check_finds_what_is_wrong_with_a_reward(tmp_path, tiny, source, settings, words):
    result = troupe("check", write_run(tmp_path, tiny, reward=write_reward(tmp_path, source, **settings)), status=2)
    assert all(word in result.stderr for word in words), result.stderr
    assert "<troupe>" not in result.stderr and not (tmp_path / "run").exists()


def test_check_tries_each_data_source(tmp_path, tiny):
    rows = [{"prompt": "a", "answer": "1/2", "data_source": source} for source in ("sums", "words")]
    parts = [{"type": "math", "data_source": "sums", "wrong": -1}, {"type": "exact", "weight": 2}]
    said = troupe("check", write_run(tmp_path, tiny, rows, reward={"pattern": None, "parts": parts})).stdout
    assert 'row 0 of sums: "Answer: 1/2" scores 1, and "I do not know." scores -1' in said
    assert 'row 1 of words: "1/2" scores 2, and "I do not know." scores 0' in said
    assert "the same score" not in said


def test_check_warns_of_a_reward_that_cannot_tell_right_from_wrong(tmp_path, tiny):
    reward = write_reward(
        tmp_path, "def compute_score(solution_str, ground_truth): return solution_str == ground_truth"
    )
    said = troupe("check", write_run(tmp_path, tiny, [{"prompt": "a", "answer": 7}], reward=reward)).stdout
    assert "warning: the reward gives row 0's own answer and a wrong one the same score" in said


def test_a_program_answers_lines(tmp_path, tiny):
    (tmp_path / "score.py").write_text(
        "import json, sys\n"
        "for line in sys.stdin:\n"
        "    call = json.loads(line)\n"
        "    print('scoring', call['row'])\n"
        "    score = len(call['completion']) + call['kwargs']['add']\n"
        "    print(json.dumps({'id': call['id'], 'score': score, 'ids': len(call['completion_ids'])}), flush=True)\n"
    )
    reward = {"type": "program", "pattern": None, "command": [sys.executable, "score.py"], "kwargs": {"add": 2}}
    _, samples, _ = train(tmp_path, tiny, reward)
    assert len(samples) == 16
    for sample in samples:
        assert (sample["reward"], sample["reward/ids"]) == (len(sample["text"]) + 2, len(sample["completion_ids"]))

    silent = ["--set", 'reward.command=["sed", "-u", "s/.*/1/"]', "--set", "reward.timeout_seconds=0.3"]
    said = troupe("check", tmp_path / "run.json", "--allow-changes", *silent, status=2).stderr
    assert 'repeat each "id"' in said


@pytest.fixture
def server(monkeypatch):
    """Its `answer` turns a request into a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            allowed = self.headers["Authorization"] == "Bearer hunter2"
            status, body = self.server.answer(call) if allowed else (401, "who?")
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    monkeypatch.setitem(os.environ, "JUDGE_TOKEN", "hunter2")
    monkeypatch.setitem(os.environ, "no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        url = f"http://127.0.0.1:{running.server_port}/score"
        running.reward = {"type": "http", "pattern": None, "url": url, "token_variable": "JUDGE_TOKEN"}
        threading.Thread(target=running.serve_forever, args=(0.02,)).start()
        yield running
        running.shutdown()


def test_a_server_gets_calls_together_and_again(tmp_path, tiny, server):
    together, statuses = threading.Barrier(16, timeout=60), [429, 503, 500]

    def answer(call):
        try:
            return statuses.pop(), "busy"
        except IndexError:
            together.wait()
            return 200, {"score": len(call["completion"]), "prompt": len(call["prompt"])}

    server.answer = answer
    _, samples, (metrics,) = train(tmp_path, tiny, server.reward)
    assert [sample["reward"] for sample in samples] == [len(sample["text"]) for sample in samples]
    assert metrics["reward/prompt"] > 5
    assert len(events_of(tmp_path / "run", "retry", role="reward")) == 3
    assert "hunter2" not in (tmp_path / "run/config.json").read_text()


@pytest.mark.parametrize(
    ("status", "words"), [(503, "2 tries failed. At the last: HTTP status 503"), (404, ': HTTP status 404 "no"')]
)
def test_a_server_that_fails_stops_the_run(tmp_path, tiny, server, status, words):
    server.answer = lambda _: (status, "no")
    result, _, _ = train(tmp_path, tiny, server.reward | {"retries": 1}, status=1)
    assert words in result.stderr
    assert bool(events_of(tmp_path / "run", "retry")) == (status == 503)


def test_a_server_that_is_late_leaves_the_sample_out(tmp_path, tiny, server):
    over, first = threading.Event(), threading.Lock()

    def answer(_):
        if first.acquire(blocking=False):
            over.wait(60)
        return 200, 1

    server.answer = answer
    _, _, (metrics,) = train(tmp_path, tiny, server.reward | {"retries": 0, "timeout_seconds": 2})
    over.set()
    assert (metrics["timed_out_samples"], metrics["unscored_samples"]) == (1, 1)

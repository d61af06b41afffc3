"""The C++ examples, and the manual's snippets of them."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from jobs import ENDLESS, Job, check_each_prompt_once, events_of
from reference import SGD, check_change_in_weights
from support import ROOT, TROUPE, read_lines, troupe, write_reward, write_run

OFFLINE = ROOT / "examples/offline.json"


def example(name, *arguments, **options):
    return troupe(*arguments, program=TROUPE.with_name(f"example_{name}"), **options)


def check_learning(folder):
    before, *_, after = read_lines(folder / "validation.jsonl")
    assert after["reward_mean"] > before["reward_mean"] + 0.4


def test_the_smallest_job_learns_on_policy(tmp_path):
    example("minimal", "examples/tiny-model/", tmp_path, cwd=ROOT)
    assert "resuming after step 100" in example("minimal", "tiny-model", tmp_path, cwd=ROOT / "examples").stderr
    check_learning(tmp_path)
    assert {line["staleness_max"] for line in read_lines(tmp_path / "metrics.jsonl")} == {0}


def test_the_asynchronous_job_has_a_process_per_worker(tmp_path):
    assert example("asynchronous", OFFLINE, f"run.dir={tmp_path}", "trainer.steps=10").stdout == "reached step 10\n"
    joined = events_of(tmp_path, "joined")
    assert sorted(event["role"] for event in joined) == ["rollout"] * 3 + ["trainer"] * 2
    assert len({event["pid"] for event in joined}) == 5


def test_the_colocated_job_offloads_both_roles(tmp_path):
    printed = example("colocated", OFFLINE, f"run.dir={tmp_path}", "trainer.steps=5").stdout
    offloads = events_of(tmp_path, "offloaded")
    assert printed == f"{len(offloads)} offloads in 5 steps\n"
    assert {event["role"] for event in offloads} == {"trainer", "rollout"}


def test_a_custom_reward_advantage_and_loss_learn(tmp_path):
    example("custom", OFFLINE, f"run.dir={tmp_path}")
    check_learning(tmp_path)
    samples = read_lines(tmp_path / "rollouts.jsonl")
    assert {sample["reward"] for sample in samples} == {0, 0.1, 1}
    assert all((16 * sample["advantage"]).is_integer() for sample in samples)


def test_an_own_actor_adds_a_rollout_worker(tmp_path):
    printed = example("autoscaler", OFFLINE, f"run.dir={tmp_path}", "trainer.steps=300").stdout
    assert printed.startswith("adding a rollout worker after step")
    spans = (tmp_path / "trace.json").read_text()
    track = re.search(r'"name":"rollout 1"},"pid":0,("tid":\d+)', spans)[1]
    assert re.search(rf'"name":"sample".*{track}}}', spans)


def test_other_processes_use_an_own_loss_and_take_an_added_worker(tmp_path, tiny):
    troupe(write_run(tmp_path, tiny, trainer={"steps": 100000}), program=TROUPE.with_name("test_composed"))
    assert {round(line["loss"], 3) for line in read_lines(tmp_path / "run/metrics.jsonl")} == {7}
    drawn = events_of(tmp_path / "run", "first_token")
    assert [event["rank"] for event in drawn] == [0, 1] and len({event["pid"] for event in drawn}) == 2


def test_the_curriculum_prefers_rows_that_teach_and_resumes_with_its_state(tmp_path, tiny):
    source = "def compute_score(solution_str, ground_truth, **_):\n    return len(solution_str) * ground_truth"
    rows = [{"prompt": f"row {i}", "answer": int(i < 2)} for i in range(10)]
    sections = {"reward": write_reward(tmp_path, source), "run": {"deterministic": True}}
    run = write_run(tmp_path, tiny, rows, trainer={"steps": 20}, **sections)
    for steps in (3, 10, 20):
        example("curriculum", run, f"trainer.steps={steps}")
    example("curriculum", run, f"run.dir={tmp_path}/unbroken")
    samples = read_lines(tmp_path / "run/rollouts.jsonl")
    assert samples == read_lines(tmp_path / "unbroken/rollouts.jsonl")
    late = [sample["row"] < 2 for sample in samples if sample["step"] > 12]
    assert sum(late) > len(late) / 2


def test_a_stage_actor_that_is_killed_loses_no_group(tmp_path, tiny):
    sections = {"trainer": SGD | ENDLESS | {"learning_rate": 0.003}, "rollout": {"temperature": 0.3}}
    run = write_run(tmp_path, tiny, **sections)
    with Job(None, run, program=TROUPE.with_name("example_stage_actor")) as job:
        job.train(2)
        os.kill(job.pid("repeats", 0), signal.SIGKILL)
        job.wait_for(lambda: len(job.workers()) == 2)
        job.train(4)
        job.process.terminate()
        assert job.wait() == 0
    assert re.search(r"repeats x 1 +own processes; restarted alone", job.log.read_text())
    assert len(set(job.workers())) == 2 and "repeats 0" in (job.folder / "trace.json").read_text()
    check_each_prompt_once(job.folder)

    def further(row, _):
        tokens = torch.tensor(row["completion_ids"])
        return torch.cat([torch.zeros(1), -0.5 * (tokens[1:] == tokens[:-1])])

    assert any(any(sample["token_advantages"]) for sample in read_lines(job.folder / "rollouts.jsonl"))
    check_change_in_weights(tiny, job.folder, job.folder / f"checkpoints/step_{job.steps()}/model", further=further)


def test_trainers_restart_beside_a_thread_that_was_left_behind(tmp_path, tiny):
    with Job("hang", write_run(tmp_path, tiny, trainer=ENDLESS), program=TROUPE.with_name("test_all_roles")) as job:
        job.wait_for(lambda: job.events("restart", role="sleeper"))
        os.kill(job.pid("trainer", 0), signal.SIGKILL)
        job.wait_for(lambda: len(job.events("joined", role="trainer")) == 2)
        job.train(2)
        assert len(job.events("start", role="coordinator")) == 2


def test_tensors_move_between_processes(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        *received, _ = pool.map(lambda role: example("tensors", role, tmp_path).stdout, ["receive", "receive", "send"])
    assert received == ["".join(f"version {i}, ids {i + 2}, weight {i}\n" for i in range(3))] * 2


@pytest.mark.parametrize("page", [page for page in sorted(ROOT.glob("docs/**/*.md")) if "```cpp" in page.read_text()])
def test_the_manuals_cpp_is_from_compiled_files(page):
    def lines(text):
        return "\n".join(line.strip() for line in text.strip().splitlines())

    sources = [
        lines(path.read_text()) for path in [*ROOT.glob("examples/cpp/*.cpp"), *ROOT.glob("models/families/*.cpp")]
    ]
    for snippet in re.findall(r"```cpp\n(.*?)```", page.read_text(), re.DOTALL):
        assert any(lines(snippet) in source for source in sources), snippet

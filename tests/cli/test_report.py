"""report.html: what it says, and that text stays text in it."""

import shutil
from html.parser import HTMLParser

import pytest
from support import edit_json, read_lines, troupe, write_lines, write_run

MARKUP = '</pre><script>alert("x")</script><img src=//a.invalid onerror=b>&amp;\x1b[2J'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("finished")
    rows = [{"prompt": f"{i} {MARKUP}", "answer": MARKUP} for i in range(10)]
    assert "run/report.html" in troupe("train", write_run(folder, tiny, rows, trainer={"steps": 6})).stdout
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints", "final"))


def edit_lines(path, **changes):
    write_lines(path, [line | changes for line in read_lines(path)])


def test_a_run_leaves_a_page_that_needs_nothing_else(finished):
    page = Page(finished / "report.html")
    for words in (
        "Reward",
        "Entropy",
        "Tokens by staleness",
        "trainer 0",
        "rollout 0",
        "Early",
        "step 1, ",
        "step 6, ",
    ):
        assert words in page.text
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"} and "url(" not in page.text


def test_the_cause_of_a_rewards_failure_stays_out(run):
    details = {"reward": "could not connect to judge.invalid", "trainer": "out of memory"}
    failures = [{"event": "failed", "role": role, "rank": 0, "detail": detail} for role, detail in details.items()]
    write_lines(run / "events.jsonl", failures)
    troupe("report", run)
    text = Page(run / "report.html").text
    assert "reward 0, failed" in text and "judge.invalid" not in text and "trainer 0, failed: out of memory" in text


def test_outputs_prompts_and_names_stay_text(run):
    edit_lines(run / "rollouts.jsonl", text=f"said {MARKUP}")
    named = run.rename(run.with_name('"><script>'))
    troupe("report", named)
    page = Page(named / "report.html")
    assert f"said {MARKUP.partition(chr(27))[0]}" in page.text and '"><script>' in page.text
    assert "\x1b" not in page.text and not page.tags & {"script", "img"}


@pytest.mark.parametrize(
    ("trainer", "rollout", "reward", "advice"),
    [
        (0.38, 0.95, 0, "The trainer waited 62% of the time: add rollout workers"),
        (0.2, 0.94, 1, "add rollout workers"),
        (0.9, 0.4, 0, "the samplers waited 60% of the time: add trainers"),
        (0.3, 0.2, 0.9, "pending for 90%. Run more at once (reward.workers"),
        (0.9, 0.9, 0, "in balance"),
        (0.4, 0.4, 0, "Raise sync.max_staleness"),
    ],
)
def test_it_names_what_limits_the_run(run, trainer, rollout, reward, advice):
    busy = {"trainer_busy_seconds": trainer, "rollout_busy_seconds": rollout, "reward_busy_seconds": reward}
    edit_lines(
        run / "metrics.jsonl", step_seconds=1, sync_seconds=0, reduce_seconds=0, checkpoint_busy_seconds=0, **busy
    )
    troupe("report", run)
    assert advice in Page(run / "report.html").text


QUARTERS = "between its first quarter and its last"
RISING, FLAT = [i / 20 for i in range(20)], [0.4, 0.6] * 10


@pytest.mark.parametrize(
    ("figures", "advice"),
    [
        ({"reward_mean": RISING}, f"The run learns: {QUARTERS}, the reward has gone from 0.1 to 0.85."),
        ({"reward_mean": RISING, "reward/acc": RISING[::-1]}, "Meanwhile reward/acc has fallen from 0.85 to 0.1"),
        ({"reward_mean": RISING[::2] + RISING[::-2]}, "The run learned and then got worse"),
        (
            {"reward_mean": RISING[::-1]},
            f"gets worse: {QUARTERS}, the reward has gone from 0.85 to 0.1. Lower trainer.learning",
        ),
        ({}, f"no clear learning: {QUARTERS}, the reward has gone from 0.48 to 0.52. Train for longer"),
        ({"cut_off_samples": [8] * 20}, "80% of the samples are cut off"),
        ({"equal_reward_groups": [9] * 20}, "90% of the groups have equal rewards"),
        ({"equal_reward_groups": [10] * 20, "cut_off_samples": [6] * 20}, "100% of the groups have equal rewards"),
        ({"equal_reward_groups": [10] * 20, "cut_off_samples": [10] * 20}, "100% of the samples are cut off"),
        ({"entropy": [1] * 10 + [0.01] * 10}, "The entropy has collapsed"),
        ({"entropy": [1] * 10 + [5] * 10}, "The entropy has more than doubled"),
        ({"clip_fraction": [0.2] * 20}, "Lower sync.max_staleness"),
        ({"explained_variance": [0] * 20}, "The critic does not predict the rewards"),
    ],
)
def test_it_says_whether_the_run_learns(run, figures, advice):
    usual = {"format_version": 1, "samples": 10, "groups": 10, "filtered_groups": 0, "entropy": 1}
    figures = {"step": range(1, 21), "reward_mean": FLAT} | figures
    write_lines(run / "metrics.jsonl", [usual | {key: figures[key][i] for key in figures} for i in range(20)])
    troupe("report", run)
    assert advice in Page(run / "report.html").text


def test_it_sees_held_out_rewards_that_do_not_follow(run):
    write_lines(run / "metrics.jsonl", [{"step": i + 1, "reward_mean": reward} for i, reward in enumerate(RISING)])
    write_lines(run / "validation.jsonl", [{"step": 0, "reward_mean": 0.3}, {"step": 20, "reward_mean": 0.2}])
    troupe("report", run)
    assert "On the held-out prompts it has gone from 0.3 to 0.2" in Page(run / "report.html").text


def test_the_rewards_parts_and_the_tools_have_curves(run):
    edit_lines(run / "metrics.jsonl", **{"reward/<img>": 1, "tools/calls": 2})
    troupe("report", run)
    page = Page(run / "report.html")
    assert "reward/<img>" in page.text and "Calls of tools per episode" in page.text and "img" not in page.tags


def test_several_runs_stand_side_by_side(finished, run, tmp_path):
    edit_json(run / "config.json", algorithm={"name": "dapo"})
    assert troupe("report", finished, run, cwd=tmp_path).stdout.strip().endswith("report.html")
    text = Page(tmp_path / "report.html").text
    assert 'algorithm.name"grpo""dapo"' in text and "trainer.steps6" not in text


def test_logs_that_are_cut_short_or_missing_still_give_a_page(run):
    for name in ("metrics.jsonl", "rollouts.jsonl", "trace.json"):
        (run / name).write_bytes((run / name).read_bytes()[:-40])
    troupe("report", run)
    assert "steps5" in Page(run / "report.html").text
    for log in [*run.glob("*.jsonl"), run / "trace.json"]:
        log.unlink()
    troupe("report", run)
    assert "No step has finished yet" in Page(run / "report.html").text


def test_bad_input_is_named_and_nothing_is_overwritten(run, tmp_path):
    assert "is not a run folder" in troupe("report", tmp_path, status=2).stderr
    before = (run / "metrics.jsonl").read_bytes()
    assert "is not a report" in troupe("report", run, "--out", run / "metrics.jsonl", status=2).stderr
    assert (run / "metrics.jsonl").read_bytes() == before
    edit_lines(run / "metrics.jsonl", format_version=99)
    assert "Upgrade Troupe" in troupe("report", run, status=2).stderr

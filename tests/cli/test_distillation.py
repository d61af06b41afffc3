"""Teachers: their log-probs and the student's steps, taken again in transformers."""

import json
import shutil

import pytest
import torch
from jobs import events_of
from reference import EVERYTHING, SGD, check_change_in_weights, scores
from support import TROUPE, load_model, read_lines, save_model, sets, troupe, write_lines, write_run

NO_REWARD = {"type": None, "pattern": None}
DISTILL = {"algorithm": {"name": "distill"}, "reward": NO_REWARD}
ROWS = [{"prompt": f"row {i}", "data_source": ["math/easy", "code", "chat"][i % 3]} for i in range(9)]
GENTLE_SGD = SGD | {"learning_rate": 0.1}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """They differ from the student, and from each other, in family, size and the width of the output layer."""
    folder = tmp_path_factory.mktemp("teachers")
    return [
        save_model(folder / "a", "qwen3_5_text", vocab_size=320),
        save_model(folder / "b", "gemma3_text", hidden_size=72),
    ]


def check_steps(student, run, teacher_of, weight=1, temperature=1):
    """`teacher_of` gives a row's teacher, or None."""

    @torch.no_grad()
    def further(row, logprobs):
        if (teacher := teacher_of(row["row"])) is None:
            assert "teacher_logprobs" not in row
            return 0
        taught, _ = scores(teacher, row, temperature)
        assert row["teacher_logprobs"] == pytest.approx(taught.tolist(), abs=1e-4)
        return weight * (taught - logprobs)

    check_change_in_weights(student, run, tolerance=1e-4, further=further)


@pytest.mark.parametrize(("command", "trainer"), [("train", {}), ("launch", EVERYTHING)])
def test_distillation_takes_the_steps_that_transformers_takes(tmp_path, tiny, teachers, command, trainer):
    sections = {"teacher": {"path": str(teachers[0]), "workers": 2}, "rollout": {"temperature": 0.8}}
    data = {"validation": str(write_lines(tmp_path / "held_out.jsonl", ROWS))}
    troupe(command, write_run(tmp_path, tiny, trainer=GENTLE_SGD | trainer, data=data, **sections, **DISTILL))
    teacher = load_model(teachers[0])
    check_steps(tiny, tmp_path / "run", lambda _: teacher, temperature=0.8)
    assert all(
        line["teacher_kl"] > 0 and line["reward_mean"] is None for line in read_lines(tmp_path / "run/metrics.jsonl")
    )
    before, after = read_lines(tmp_path / "run/validation.jsonl")
    assert after["teacher_kl"] < before["teacher_kl"]
    assert len(events_of(tmp_path / "run", "pulled", role="teacher")) == 2
    assert "teacher 1" in (tmp_path / "run/trace.json").read_text()
    assert "teacher" in (tmp_path / "run/report.html").read_text()


def test_a_teacher_with_experts_teaches_a_student_that_is_split_in_every_way(tmp_path):
    student, teacher = save_model(tmp_path / "student", "qwen3_moe"), save_model(tmp_path / "teacher", "deepseek_v3")
    trainer = GENTLE_SGD | {"steps": 2, "prompts_per_step": 2, "ranks": 2, "expert_parallel": 2, "context_parallel": 2}
    sections = {"teacher": {"path": str(teacher)}, "rollout": {"tensor_parallel": 2}, "sync": {"max_staleness": 0}}
    troupe("launch", write_run(tmp_path, student, trainer=trainer, **sections, **DISTILL))
    model = load_model(teacher)
    check_steps(student, tmp_path / "run", lambda _: model)


def test_teachers_beside_a_reward_are_chosen_by_data_source(tmp_path, tiny, teachers):
    parts = [
        {"path": str(path), "data_source": source} for path, source in zip(teachers, ["math*", "code"], strict=True)
    ]
    run = write_run(tmp_path, tiny, ROWS, teacher={"parts": parts, "weight": 0.3}, trainer=GENTLE_SGD | {"ranks": 2})
    troupe("train", run)
    models = [*map(load_model, teachers), None]
    check_steps(tiny, tmp_path / "run", lambda row: models[row % 3], weight=0.3)
    flow = troupe("check", run).stdout.split("flow")[1]
    assert (
        flow.index("rollout x 1") < flow.index("teacher x 1") < flow.index("teacher_2 x 1") < flow.index("trainer x 2")
    )


def test_the_example_with_two_teachers_takes_the_same_steps(tmp_path, tiny, teachers):
    example = TROUPE.with_name("example_two_teachers")
    refused = troupe(write_run(tmp_path, tiny, ROWS, reward=NO_REWARD), *teachers, program=example, status=1)
    assert 'no teacher is for the data source "chat"' in refused.stderr
    run = write_run(tmp_path, tiny, ROWS[:2], trainer=GENTLE_SGD, reward=NO_REWARD)
    assert "KL" in troupe(run, *teachers, program=example).stderr
    check_steps(tiny, tmp_path / "run", [*map(load_model, teachers)].__getitem__)


def test_the_best_checkpoint_goes_by_the_teacher_even_with_a_reward(tmp_path, tiny, teachers):
    sections = {"algorithm": {"name": "distill"}, "teacher": {"path": str(teachers[0])}, "checkpoint": {"keep": 1}}
    sections |= {"data": {"validation": "train.jsonl"}, "validation": {"every_steps": 1, "keep_best": True}}
    troupe("train", write_run(tmp_path, tiny, trainer={"steps": 6, "learning_rate": 0.02}, **sections))
    best = min(read_lines(tmp_path / "run/validation.jsonl")[1:], key=lambda line: line["teacher_kl"])
    assert {path.name for path in (tmp_path / "run/checkpoints").iterdir()} == {f"step_{best['step']}", "step_6"}


def test_a_teacher_that_no_row_is_for_gets_a_warning(tmp_path, tiny):
    run = write_run(tmp_path, tiny, ROWS, teacher={"path": str(tiny), "data_source": "mth*"})
    assert "warning: no row of the data is for teacher" in troupe("check", run).stdout


def test_a_teacher_with_other_ids_is_refused_by_name(tmp_path, tiny):
    other = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    error = troupe("train", write_run(tmp_path, tiny, teacher={"path": str(other)}, **DISTILL), status=2).stderr
    assert f'teacher ({other}): it has "b" as token' in error
    assert not (tmp_path / "run").exists()


def test_distillation_that_would_teach_nothing_is_refused(tmp_path, tiny):
    run = write_run(tmp_path, tiny, ROWS, **DISTILL)
    assert "teacher.path is missing" in troupe("check", run, status=2).stderr
    some = sets({"teacher.path": str(tiny), "teacher.data_source": ["math*", "code"]})
    assert 'no teacher is for the data source "chat"' in troupe("check", run, *some, status=2).stderr


def test_a_run_does_not_resume_with_another_teacher_in_the_same_folder(tmp_path, tiny, teachers):
    teacher = shutil.copytree(teachers[0], tmp_path / "teacher")
    run = write_run(tmp_path, tiny, teacher={"path": "teacher/"}, **DISTILL)
    troupe("train", run, "--set", "trainer.steps=1")
    shutil.copytree(teachers[1], teacher, dirs_exist_ok=True)
    assert "has changed" in troupe("train", run, "--set", "teacher.name=big", status=2).stderr

"""PPO, with its critic as a sequence classifier of transformers."""

import json

import pytest
import torch
from reference import EVERYTHING, SGD, check_change, check_change_in_weights, divergence, flat
from support import ROOT, load_classifier, read_lines, save_classifier, sets, troupe, write_run


def values_of(critic, row):
    """The value of the state before each token."""
    ids = torch.tensor([row["prompt_ids"] + row["completion_ids"]])
    states = critic.model(ids, use_cache=False).last_hidden_state[0, len(row["prompt_ids"]) - 1 : -1]
    return critic.score(states)[:, 0]


def generalized_advantages(row, values, algorithm):
    rewards = torch.zeros_like(values)
    if algorithm["kl_coef"]:
        rewards -= algorithm["kl_coef"] * divergence(algorithm["kl_estimator"], row["sampled"], row["reference"])
    rewards[-1] += row["reward"]
    errors = rewards + algorithm["gamma"] * torch.cat([values[1:], torch.zeros(1)]) - values
    decay = (algorithm["gamma"] * algorithm["lambda"]) ** torch.arange(len(values))
    return torch.stack([(decay[: len(values) - t] * errors[t:]).sum() for t in range(len(values))])


def estimator(critic, config):
    """Returns redo's `estimate`, which trains the critic too."""
    settings = config["critic"]
    optimizer = torch.optim.SGD(critic.parameters(), lr=settings["learning_rate"])

    def estimate(rows, metrics):
        with torch.no_grad():
            old = [values_of(critic, row) for row in rows]
        advantages = [generalized_advantages(row, v, config["algorithm"]) for row, v in zip(rows, old, strict=True)]
        variance, mean = torch.var_mean(torch.cat(advantages))
        for row, own in zip(rows, advantages, strict=True):
            row["A"] = (own - mean) / (variance + 1e-8).sqrt()
        old = torch.cat(old)
        returns = old + torch.cat(advantages)
        for epoch in range(settings["epochs"]):
            values = torch.cat([values_of(critic, row) for row in rows])
            held = values.clamp(old - settings["clip"], old + settings["clip"])
            loss = torch.maximum((values - returns) ** 2, (held - returns) ** 2).mean() / 2
            assert epoch > 0 or metrics["value_loss"] == pytest.approx(loss.item(), abs=1e-4)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return metrics["step"] > settings["warmup_steps"]

    return estimate


@pytest.mark.parametrize(
    ("command", "trainer", "algorithm", "critic"),
    [
        ("train", {}, {"group_size": 1}, {}),
        ("train", {"ranks": 3}, {"gamma": 0.9, "lambda": 0.8, "kl_coef": 0.2}, {"warmup_steps": 1}),
        ("launch", EVERYTHING, {"lambda": 0.9}, {"epochs": 3, "clip": 0.05}),
        ("train", {"ranks": 4, "context_parallel": 2}, {"kl_coef": 0.2}, {}),
    ],
)
def test_both_models_take_the_steps_that_transformers_takes(tmp_path, tiny, command, trainer, algorithm, critic):
    folder = save_classifier(tmp_path / "critic", "qwen3", hidden_size=60)
    sections = {"trainer": SGD | {"learning_rate": 0.1} | trainer, "algorithm": {"name": "ppo"} | algorithm}
    critic = critic | {"path": str(folder), "learning_rate": 0.02}
    troupe(command, write_run(tmp_path, tiny, critic=critic, **sections))
    run, model = tmp_path / "run", load_classifier(folder)
    before, config = flat(model), json.loads((run / "config.json").read_text())
    check_change_in_weights(tiny, run, tolerance=1e-4, estimate=estimator(model, config))
    check_change(before, model, load_classifier(run / "checkpoints/step_3/critic"))
    assert (read_lines(run / "metrics.jsonl")[0]["value_clip_fraction"] > 0) == ("epochs" in critic)


def test_resumes_change_no_bit_of_either_model(tmp_path, tiny):
    sections = {"algorithm": {"name": "ppo"}, "critic": {"warmup_steps": 2, "epochs": 2}, "lora": {"rank": 2}}
    run = write_run(tmp_path, tiny, trainer={"steps": 6}, run={"deterministic": True}, **sections)
    for steps in (1, 3, 6):
        troupe("train", run, *sets({"trainer.steps": steps}))
    troupe("launch", run, *sets({"run.dir": str(tmp_path / "unbroken")}))
    for name in ("final/model", "checkpoints/step_6/critic/model", "checkpoints/step_6/critic/optimizer"):
        resumed, unbroken = ((tmp_path / one / f"{name}.safetensors").read_bytes() for one in ("run", "unbroken"))
        assert resumed == unbroken


def test_groups_of_one_learn_the_offline_task(tmp_path):
    settings = {"algorithm.name": "ppo", "algorithm.group_size": 1, "trainer.prompts_per_step": 64}
    settings |= {"critic.learning_rate": 1e-3, "run.deterministic": True, "run.dir": str(tmp_path)}
    troupe("train", ROOT / "examples/offline.json", *sets(settings | {"trainer.steps": 60}))
    before, *_, after = (line["reward_mean"] for line in read_lines(tmp_path / "validation.jsonl"))
    assert before < 0.3 and after > 0.8


def test_a_critic_without_ppo_is_refused(tmp_path, tiny):
    run = write_run(tmp_path, tiny, critic={"learning_rate": 0.1})
    assert 'only the advantage "gae" has a critic' in troupe("check", run, status=2).stderr

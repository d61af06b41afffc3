"""A run's logged steps, taken again in transformers."""

import json
from itertools import groupby

import pytest
import torch
from support import load_model, read_lines, reference_logprobs


def redo(model, run, reference=None):
    """Takes each logged step in transformers, from the design's formulas, and checks the logged figures on the way."""
    config = json.loads((run / "config.json").read_text())
    settings = config["trainer"]
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = [p for p in trained if p.dim() > 1]
    groups = [
        {"params": matrices, "weight_decay": settings["weight_decay"]},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0},
    ]
    if settings["optimizer"] == "sgd":
        optimizer = torch.optim.SGD(groups, lr=settings["learning_rate"])
    else:
        optimizer = torch.optim.AdamW(groups, lr=settings["learning_rate"], eps=settings["adam_epsilon"])
    steps = groupby(read_lines(run / "rollouts.jsonl"), lambda row: row["step"])
    for metrics, (_, rows) in zip(read_lines(run / "metrics.jsonl"), steps, strict=True):
        rows = list(rows)
        tokens, total = sum(sum(row["loss_mask"]) for row in rows), 0
        for _, group in groupby(rows, lambda row: (row["epoch"], row["row"])):
            group = list(group)
            rewards = torch.tensor([row["reward"] for row in group])
            for row, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
                assert row["advantage"] == pytest.approx(advantage.item(), abs=1e-5)
                logprobs = reference_logprobs(model, row, config["rollout"]["temperature"])
                ratio = (logprobs - torch.tensor(row["logprobs"])).exp()
                loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
                loss = loss.minimum(-3 * advantage) if advantage < 0 else loss
                if kl_coef := config["algorithm"]["kl_coef"]:
                    with torch.no_grad():
                        original = reference_logprobs(reference, row, config["rollout"]["temperature"])
                    loss = loss + kl_coef * ((original - logprobs).exp() - (original - logprobs) - 1)
                loss = loss.sum() / tokens
                loss.backward()
                total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings["max_grad_norm"] or float("inf"))
        assert metrics["loss"] == pytest.approx(total, abs=1e-4)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).double()


def check_change_in_weights(original, run, trained=None, tolerance=1e-3):
    model = load_model(original)
    before = flat(model)
    redo(model, run, load_model(original))
    expected, got = flat(model) - before, flat(load_model(trained or run / "final")) - before
    error = ((got - expected).norm() / expected.norm()).item()
    print(f"relative error of the change: {error:.1e}")
    assert error < tolerance

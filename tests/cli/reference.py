"""Takes a run's logged steps again in transformers, with each algorithm's formulas as its paper writes them."""

import json
from itertools import groupby

import pytest
import torch
from support import load_model, read_lines

# The small hybrid's gradient is several times the other models', and their rate makes its steps chaotic.
GENTLE = {"learning_rate": 0.03}
SGD = {"optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "micro_batch_tokens": 150}
BOTH = ["parameters", "optimizer"]
EVERYTHING = {"ranks": 4, "tensor_parallel": 2, "shard": "full", "activation_checkpointing": ["layer"], "offload": BOTH}


def scores(model, row, temperature):
    """Returns the log-prob and the entropy at each trained token."""
    prompt, completion = row["prompt_ids"], row["completion_ids"]
    firsts, parents = zip((0, -1), *row.get("branches", []), strict=True)
    contexts, logits = {-1: prompt}, []
    for first, end, parent in zip(firsts, (*firsts[1:], len(completion)), parents, strict=True):
        path = contexts[parent] + completion[first:end]
        contexts |= {last: path[: len(path) - end + last + 1] for last in parents if first <= last < end}
        # A tree's first token may follow nothing, and is then not trained.
        logits.append(model(torch.tensor([path]), use_cache=False).logits[0].roll(1, 0)[first - end :])
    logits = torch.cat(logits)
    policy = torch.distributions.Categorical(logits=logits / temperature)
    trained = torch.tensor(row["loss_mask"]).bool()
    return policy.log_prob(torch.tensor(completion))[trained], policy.entropy()[trained]


def divergence(kind, logprobs, reference):
    d = reference - logprobs
    return {"k1": -d, "k2": d * d / 2, "k3": (d.exp() - d - 1).clamp(max=10)}[kind]


def set_advantages(rows, algorithm, max_tokens):
    """Gives each row a tensor "A", per trained token."""
    kind = algorithm["advantage"]
    for row in rows:
        cache, paid = algorithm["overlong_tokens"], torch.zeros_like(row["sampled"])
        if algorithm["kl_coef"] and algorithm["kl_in"] == "reward":
            paid = algorithm["kl_coef"] * divergence(algorithm["kl_estimator"], row["sampled"], row["reference"])
        punishment = min(0, (max_tokens - cache - len(row["completion_ids"])) / cache) if cache else 0
        reward = (row["reward"] or 0) + algorithm["overlong_penalty"] * punishment
        row["A"], row["score"] = reward - paid.flip(0).cumsum(0).flip(0), reward - paid.sum().item()
        if kind == "none":
            row["A"] = torch.zeros_like(paid)
    for _, group in groupby(rows if kind not in ("batch_std", "none") else [], lambda row: (row["epoch"], row["row"])):
        group = list(group)
        rewards = torch.tensor([row["score"] for row in group], dtype=torch.double)
        baseline = (rewards.sum() - rewards) / (len(group) - 1) if kind == "leave_one_out" else rewards.mean()
        advantages = (rewards - baseline) / (rewards.std() + 1e-6 if kind == "group_std" else 1)
        for row, advantage in zip(group, advantages.tolist(), strict=True):
            row["A"] = torch.full_like(row["A"], advantage)
    if kind.endswith("batch_std"):
        variance, mean = torch.var_mean(torch.cat([row["A"] for row in rows]))
        for row in rows:
            row["A"] = (row["A"] - mean) / (variance + 1e-8).sqrt()


def token_losses(algorithm, row, logprobs, entropy):
    advantage, drift = row["A"], logprobs.detach() - row["sampled"]
    weights = {"token": drift.exp(), "sequence": drift.sum().exp(), "sequence_mean": drift.mean().exp()}
    log_ratio = logprobs - (logprobs.detach() if algorithm["decoupled"] else row["sampled"])
    if algorithm["loss"] == "gspo":
        # This is the paper's GSPO-token, which is GSPO wherever a completion's tokens have the same weight.
        log_ratio = logprobs - logprobs.detach() + log_ratio.mean().detach()
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - algorithm["clip_low"], 1 + algorithm["clip_high"])
    if algorithm["loss"] == "cispo":
        loss = -clipped.detach() * advantage * logprobs
    else:
        loss = -torch.minimum(ratio * advantage, clipped * advantage)
        if cap := algorithm["ratio_cap"]:
            loss = torch.where(advantage < 0, loss.minimum(-cap * advantage), loss)
    if (level := algorithm["importance_weight"]) != "none":
        loss = loss * weights[level].clamp(max=algorithm["importance_cap"] or torch.inf)
    if (level := algorithm["importance_mask"]) != "none":
        loss = loss * ((weights[level] >= algorithm["mask_low"]) & (weights[level] <= algorithm["mask_high"]))
    if algorithm["kl_coef"] and algorithm["kl_in"] == "loss":
        loss = loss + algorithm["kl_coef"] * divergence(algorithm["kl_estimator"], logprobs, row["reference"])
    return loss - algorithm["entropy_coef"] * entropy


def redo(model, run, reference=None, slack=1, estimate=None, further=None):
    """Takes each logged step in transformers, and checks the logged figures, with `slack` times float32's margins.

    `estimate(rows, metrics)` takes the place of set_advantages, and returns whether the step trains the model.
    `further(row, logprobs)` returns what is added to each token's advantage.
    """
    config = json.loads((run / "config.json").read_text())
    settings, algorithm, rollout = config["trainer"], config["algorithm"], config["rollout"]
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
        rows, total = list(rows), 0
        for row in rows:
            row["sampled"] = torch.tensor(row["logprobs"])[torch.tensor(row["loss_mask"]).bool()]
            if algorithm["kl_coef"]:
                with torch.no_grad():
                    row["reference"], _ = scores(reference, row, rollout["temperature"])
        if estimate is None:
            set_advantages(rows, algorithm, rollout["max_new_tokens"])
        elif not estimate(rows, metrics):
            continue
        rows = [row for row in rows if len(row["sampled"])]
        tokens = sum(len(row["sampled"]) for row in rows)
        for row in rows:
            if not (estimate or (algorithm["kl_coef"] and algorithm["kl_in"] == "reward")):
                assert row["advantage"] == pytest.approx(row["A"][0].item(), abs=1e-5)
            logprobs, entropy = scores(model, row, rollout["temperature"])
            if further:
                row["A"] = row["A"] + further(row, logprobs.detach())
            losses = token_losses(algorithm, row, logprobs, entropy)
            divisors = {
                "token_mean": tokens,
                "sequence_mean": len(rows) * len(losses),
                "sequence_sum": len(rows),
                "constant": len(rows) * rollout["max_new_tokens"],
            }
            loss = losses.sum() / divisors[algorithm["aggregation"]]
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings["max_grad_norm"] or float("inf"))
        assert metrics["loss"] == pytest.approx(total, abs=1e-4 * slack)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3 * slack)
        optimizer.step()
        optimizer.zero_grad()


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).double()


def check_change(before, expected, got, tolerance=1e-4):
    """`before` is flat, and the other two are models."""
    error = ((flat(got) - flat(expected)).norm() / (flat(expected) - before).norm()).item()
    print(f"relative error of the change: {error:.1e}")
    assert error < tolerance
    return error


def check_change_in_weights(original, run, trained=None, tolerance=1e-3, slack=1, **advantages):
    model = load_model(original)
    before = flat(model)
    redo(model, run, load_model(original), slack, **advantages)
    return check_change(before, model, load_model(trained or run / "final"), tolerance)

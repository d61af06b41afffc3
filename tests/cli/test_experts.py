"""Mixtures of experts against transformers: each family, its files, routing replay and the balance loss."""

import pytest
import reference
import torch
from reference import GENTLE, SGD, check_change, check_change_in_weights, flat
from safetensors.torch import load_file, save_file
from support import (
    edit_json,
    largest_gap,
    load_model,
    read_lines,
    reference_logprobs,
    save_model,
    sets,
    troupe,
    write_run,
)
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

ON_POLICY = {"trainer": SGD | GENTLE | {"steps": 2}, "sync": {"max_staleness": 0}, "algorithm": {"group_size": 6}}
ROWS = [{"prompt": "abcdefg h" * count + "?"} for count in (0, 1, 4, 17)]
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"mscale": 0.7, "mscale_all_dim": 1.3}
NO_EXPERT = 65535


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        (
            "qwen3_moe",
            {
                "fused": True,
                "norm_topk_prob": False,
                "num_hidden_layers": 4,
                "decoder_sparse_step": 2,
                "mlp_only_layers": [3],
            },
        ),
        ("qwen3_5_moe", {"fused": True}),
        ("qwen3_5_moe_text", {}),
        ("granitemoe", MULTIPLIERS),
        ("granitemoe", {"fused": True, "attention_bias": True}),
        ("glm4_moe", {"attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2, "norm_topk_prob": False}),
        ("deepseek_v3", {"rope_parameters": YARN, "attention_bias": True, "rms_norm_eps": 1e-2}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 18, "kv_lora_rank": 512}),
    ],
)
def test_a_family_samples_and_trains_what_transformers_does(tmp_path, family, settings):
    model, run = save_model(tmp_path / "model", family, **settings), tmp_path / "run"
    troupe("train", write_run(tmp_path, model, ROWS, **ON_POLICY))
    assert (
        largest_gap(load_model(model), [row for row in read_lines(run / "rollouts.jsonl") if row["step"] == 1]) < 1e-4
    )
    for line in read_lines(run / "metrics.jsonl"):
        assert line["logprob_gap_max"] < 1e-4 and line["routing_mismatch"] < 1e-3
    check_change_in_weights(model, run, tolerance=1e-4)
    before, after = (load_file(folder / "model.safetensors") for folder in (model, run / "final"))
    assert {name: tensor.shape for name, tensor in before.items()} == {
        name: tensor.shape for name, tensor in after.items()
    }
    assert all(after[name].equal(before[name]) for name in before if name.endswith("correction_bias"))


class Replay:
    """Has the routers of a Qwen3 MoE take the routes of one line of rollouts.jsonl."""

    def __init__(self, model):
        self.routes, self.differing, self.compared = None, 0, 0
        self.shape = (-1, len(model.model.layers), model.config.num_experts_per_tok)
        for index, layer in enumerate(model.model.layers):
            layer.mlp.gate.register_forward_hook(lambda _, __, output, index=index: self.route(index, *output))

    def take(self, row):
        self.routes = torch.tensor(row["prompt_routes"] + row["routes"]).view(self.shape)

    def route(self, layer, logits, _, own):
        given = self.routes[:, layer]
        known = given[:, 0] != NO_EXPERT
        self.compared += known.sum().item()
        self.differing += (given != own.sort().values).any(1)[known].sum().item()
        chosen = torch.where(known[:, None], given, own)
        weights = logits.softmax(-1).gather(1, chosen)
        return logits, weights / weights.sum(1, keepdim=True), chosen


@pytest.mark.parametrize(
    "layout", [{}, {"ranks": 4, "expert_parallel": 4, "context_parallel": 2, "activation_checkpointing": ["layer"]}]
)
def test_stale_samples_are_trained_through_the_experts_that_drew_them(tmp_path, monkeypatch, layout):
    folder, run = save_model(tmp_path / "model", "qwen3_moe"), tmp_path / "run"
    # These prompts begin alike, so a sampler shares their pages and a trainer their rows.
    rows = [{"prompt": f"The same few words begin each prompt, up to {i}"} for i in range(8)]
    sections = {
        "sync": {"max_staleness": 2},
        "run": {"deterministic": True, "log_routes": True},
        "algorithm": {"group_size": 4},
    }
    troupe("train", write_run(tmp_path, folder, rows, trainer=SGD | {"learning_rate": 0.1} | layout, **sections))
    model, scores = load_model(folder), reference.scores
    replay, before = Replay(model), flat(model)
    monkeypatch.setattr(reference, "scores", lambda model, row, t: replay.take(row) or scores(model, row, t))
    reference.redo(model, run)
    check_change(before, model, load_model(run / "final"))
    first, *later = (line["routing_mismatch"] for line in read_lines(run / "metrics.jsonl"))
    assert first == 0 and min(later) > 0.01 and replay.differing > 0.01 * replay.compared


def test_without_replay_the_trainer_chooses_its_own_experts(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe")
    sections = {
        "sync": {"max_staleness": 2},
        "run": {"deterministic": True},
        "algorithm": {"group_size": 4, "routing_replay": False},
    }
    troupe("train", write_run(tmp_path, model, trainer=SGD | {"learning_rate": 0.1}, **sections))
    check_change_in_weights(model, tmp_path / "run", tolerance=1e-4)
    assert {line["routing_mismatch"] for line in read_lines(tmp_path / "run/metrics.jsonl")} == {None}


@pytest.mark.parametrize("layout", [{}, {"ranks": 4, "tensor_parallel": 2, "expert_parallel": 2}])
def test_the_balance_loss_and_the_load_are_those_of_transformers(tmp_path, layout):
    # The last layer is dense, so each router sees all rows.
    folder = save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[2])
    rows = [{"prompt": "Say it.", "completion": "It is said, at some length."}, {"prompt": "And?", "completion": "No."}]
    run = write_run(
        tmp_path,
        folder,
        rows,
        algorithm={"name": "sft", "balance_coef": 0.7},
        trainer=SGD | layout | {"steps": 1, "prompts_per_step": 2, "micro_batch_tokens": 16},
    )
    edit_json(run, remove=["reward", "rollout"])
    troupe("train", run)
    model, samples = load_model(folder), read_lines(tmp_path / "run/rollouts.jsonl")
    before, tokens, loads = flat(model), sum(len(row["completion_ids"]) for row in samples), torch.zeros(2, 8)
    for row in samples:
        ids = torch.tensor([row["prompt_ids"] + row["completion_ids"][:-1]])
        layers = model(ids, output_router_logits=True).router_logits
        balance = torch.stack([load_balancing_loss_func((logits,), 8, 3) for logits in layers]).mean()
        ((0.7 * len(row["completion_ids"]) * balance - reference_logprobs(model, row).sum()) / tokens).backward()
        loads += torch.stack([logits.topk(3).indices.flatten().bincount(minlength=8) for logits in layers])
    torch.optim.SGD(model.parameters(), lr=SGD["learning_rate"]).step()
    check_change(before, model, load_model(tmp_path / "run/final"))
    (metrics,) = read_lines(tmp_path / "run/metrics.jsonl")
    assert metrics["expert_peak_load"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean().item())
    assert metrics["idle_experts"] == (loads == 0).float().mean().item()


def test_rows_that_only_pad_a_context_parallel_rank_count_for_nothing(tmp_path):
    """The only layer computes just the three outputs, which one rank has all of."""
    model = save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    sections = {"algorithm": {"name": "sft", "balance_coef": 5}, "trainer": SGD | {"steps": 1, "prompts_per_step": 1}}
    run = write_run(tmp_path, model, [{"prompt": "A prompt that is longer.", "completion": "ab"}], **sections)
    edit_json(run, remove=["reward", "rollout"])
    troupe("train", run)
    troupe("train", run, *sets({"trainer.ranks": 2, "trainer.context_parallel": 2, "run.dir": str(tmp_path / "split")}))
    check_change(flat(load_model(model)), load_model(tmp_path / "run/final"), load_model(tmp_path / "split/final"))
    assert len({read_lines(tmp_path / name / "metrics.jsonl")[0]["expert_peak_load"] for name in ("run", "split")}) == 1


def test_a_layer_for_drafts_is_carried_and_any_other_is_refused(tmp_path):
    model = save_model(tmp_path / "model", "glm4_moe")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.3.input_layernorm.weight"] = torch.randn(48)
    save_file(tensors, model / "model.safetensors")
    run = write_run(tmp_path, model, trainer={"steps": 1})
    assert "no place for the tensor model.layers.3." in troupe("check", run, status=2).stderr
    tensors["model.layers.3.eh_proj.weight"] = torch.randn(48, 96)
    save_file(tensors, model / "model.safetensors")
    troupe("train", run)
    final = load_file(tmp_path / "run/final/model.safetensors")
    assert final.keys() == tensors.keys() and all(
        final[name].equal(tensors[name]) for name in final if ".3." in name[:15]
    )


@pytest.mark.parametrize("settings", [{"model.dtype": "bfloat16"}, {"rollout.quantization": "int8"}])
def test_routers_stay_in_float32_beside_rounded_weights(tmp_path, settings):
    model = save_model(tmp_path / "model", "deepseek_v3")
    troupe(
        "train",
        write_run(tmp_path, model, trainer={"steps": 2, "learning_rate": 1e-5}),
        *sets(settings | {"checkpoint.final_dtype": "bfloat16"}),
    )
    assert max(line["logprob_gap_mean"] for line in read_lines(tmp_path / "run/metrics.jsonl")) < 0.05
    final = load_file(tmp_path / "run/final/model.safetensors")
    assert all((tensor.dtype == torch.float32) == (".mlp.gate." in name) for name, tensor in final.items())


@pytest.mark.parametrize(
    ("family", "changes", "settings", "words"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, {}, "no more than there are experts"),
        ("qwen3_moe", {"mlp_only_layers": "1"}, {}, "a list of whole numbers"),
        ("deepseek_v3", {"scoring_func": "softmax"}, {}, '"scoring_func" is "softmax"'),
        ("deepseek_v3", {"n_group": 5}, {}, "even groups"),
        (
            "qwen3_moe",
            {},
            {"trainer.ranks": 3, "trainer.expert_parallel": 3},
            "8 experts. Set it to one of: 1, 2, 4, 8",
        ),
        (
            "qwen3_moe",
            {},
            {"trainer.expert_parallel": 2},
            "no multiple of trainer.tensor_parallel 1 times trainer.expert",
        ),
        ("qwen3_moe", {}, {"trainer.ranks": 4, "trainer.context_parallel": 4}, "Set it to one of: 1, 2, 6"),
        ("qwen3_moe", {}, {"rollout.tensor_parallel": 3}, "rollout.tensor_parallel is 3"),
        ("llama", {}, {"algorithm.balance_coef": 0.1}, "the model has no experts"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_loads(tmp_path, family, changes, settings, words):
    model = save_model(tmp_path / "model", family)
    edit_json(model / "config.json", **changes)
    assert words in troupe("check", write_run(tmp_path, model), *sets(settings), status=2).stderr

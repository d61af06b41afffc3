"""Each family against transformers, in log-probs and in gradients, and the keys that change a model."""

import shutil

import pytest
from jobs import events_of
from reference import GENTLE, check_change_in_weights
from safetensors.torch import load_file, save_file
from support import (
    edit_json,
    json_lines,
    largest_gap,
    load_model,
    read_lines,
    save_model,
    sets,
    troupe,
    write_lines,
    write_run,
)

SGD = {"steps": 2, "optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "micro_batch_tokens": 600}
SECTIONS = {"trainer": SGD, "sync": {"max_staleness": 0}, "algorithm": {"group_size": 4}}
# Prompts that are shorter than a window of 7, longer, and longer than a block of queries or a chunk of the delta rule.
ROWS = [{"prompt": "abcdefg h" * count + "?"} for count in (0, 1, 4, 17)]
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"partial_rotary_factor": 0.5}
LINEAR = {"rope_type": "linear", "factor": 8.0}
TWO_ROPES = {
    "full_attention": LINEAR | {"rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
TWO_THETAS = {"rope_theta": 900.0, "rope_local_base_freq": 30.0, "rope_scaling": LINEAR}
FOUR_LAYERS = {"num_hidden_layers": 4}
SLIDING = {"use_sliding_window": True, "sliding_window": 7}


def sgd_for(family):
    return SGD | GENTLE if family == "qwen3_5_text" else SGD


def train(tmp_path, model, **sections):
    run = write_run(tmp_path, model, ROWS, **SECTIONS | sections)
    troupe("train", run)
    return run


def check_run(original, run):
    first = [row for row in read_lines(run / "rollouts.jsonl") if row["step"] == 1]
    assert largest_gap(load_model(original), first) < 1e-4
    assert max(line["logprob_gap_max"] for line in read_lines(run / "metrics.jsonl")) < 1e-4
    check_change_in_weights(original, run, tolerance=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "left_out"),
    [
        ("llama", {"rope_parameters": LLAMA3, "head_dim": 32, "tie_word_embeddings": True}, []),
        ("mistral", {"sliding_window": 7, "head_dim": 10}, []),
        ("mistral", {"sliding_window": None}, []),
        ("mistral", {"sliding_window": 7, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}, []),
        ("qwen2", {"sliding_window": 7, "max_window_layers": 0}, ["layer_types"]),
        ("qwen2", SLIDING | {"max_window_layers": 1}, ["layer_types"]),
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, []),
        ("smollm3", FOUR_LAYERS, ["no_rope_layers", "rope_parameters", "tie_word_embeddings"]),
        ("smollm3", SLIDING | {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}, ["layer_types"]),
        ("qwen3_5_text", {}, ["layer_types", "rope_parameters", "partial_rotary_factor"]),
        ("qwen3_5_text", {"rope_parameters": YARN, "linear_conv_kernel_dim": 2, "attention_bias": True}, []),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 4, "tie_word_embeddings": True}, []),
        ("gemma3_text", {"rope_parameters": TWO_ROPES, "attention_bias": True}, []),
        ("gemma3_text", TWO_THETAS | {"sliding_window_pattern": 2}, ["layer_types", "rope_parameters"]),
    ],
)
def test_a_family_samples_and_trains_what_transformers_does(tmp_path, family, settings, left_out):
    model = save_model(tmp_path / "model", family, **settings)
    # transformers saves no size for a window that is off, but published files have one.
    edit_json(model / "config.json", remove=left_out, **settings)
    train(tmp_path, model, trainer=sgd_for(family))
    check_run(model, tmp_path / "run")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "gemma3_text"])
def test_prompts_that_begin_alike_are_computed_once_by_sampler_and_trainer(tmp_path, family):
    model = save_model(tmp_path / "model", family)
    system = "".join(f"rule {i}. " for i in range(25))
    rows = [{"prompt": system + "an example " * (i % 2 * 3) + f"{i}?"} for i in range(10)]
    # Ranks in lockstep wait for a whole micro-batch. A rank by itself would start on the first group that comes.
    trainer = sgd_for(family) | {"ranks": 2, "tensor_parallel": 2, "micro_batch_tokens": 2000}
    troupe("train", write_run(tmp_path, model, rows, **SECTIONS | {"trainer": trainer}))
    check_run(model, tmp_path / "run")
    assert min(line["reused_prompt_share"] for line in read_lines(tmp_path / "run/metrics.jsonl")) > 0.4
    assert events_of(tmp_path / "run", "swapped")[-1]["reused_prompt_share"] > 0.4


def test_a_window_holds_across_tensor_parallel_ranks_and_recomputed_layers(tmp_path):
    model = save_model(tmp_path / "model", "smollm3", no_rope_layers=[0, 1], **SLIDING)
    train(tmp_path, model, trainer=SGD | {"ranks": 2, "tensor_parallel": 2, "activation_checkpointing": ["layer"]})
    check_run(model, tmp_path / "run")


def test_a_hybrid_gives_the_log_probs_of_transformers_on_both_sides_of_each_chunk(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_5_text", rms_norm_eps=1e-6, num_hidden_layers=2)
    text = "".join(f"{i * i} " for i in range(200))
    # The tokenizer adds one token. The sampler takes chunks from 16 tokens on, and at most 96 at a step.
    lengths = [1, 14, 15, 62, 63, 64, 95, 96, 127, 128, 500]
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": text[n : 2 * n], "completion": text[:n]} for n in lengths])
    for command in (["logprobs"], ["generate", "--max-new-tokens", 70, "--json"]):
        rows = json_lines(troupe(*command, "--model", model, "--data", data).stdout)
        assert len(rows) == len(lengths) and largest_gap(load_model(model), rows) < 1e-4


def test_mistral_has_a_window_of_4096_unless_its_config_says_otherwise(tmp_path):
    model = save_model(tmp_path / "model", "mistral", num_hidden_layers=1, max_position_embeddings=8192)
    edit_json(model / "config.json", remove=["sliding_window"])
    options = ["--prompt", "a" * 300 + "b" * 4000, "--max-new-tokens", 3, "--json"]
    rows = json_lines(troupe("generate", "--model", model, *options).stdout)
    assert largest_gap(load_model(model), rows) < 1e-4
    edit_json(model / "config.json", sliding_window=None)
    assert largest_gap(load_model(model), rows) > 1e-3


def test_tied_embeddings_with_a_spare_head_stay_one_tensor(tmp_path, tiny):
    model = shutil.copytree(tiny, tmp_path / "model")
    tensors = load_file(tiny / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, model / "model.safetensors")
    run = train(tmp_path, model, trainer=SGD | {"steps": 1})
    troupe("train", run, "--set", "trainer.steps=2")
    assert load_file(tmp_path / "run/final/model.safetensors").keys() == tensors.keys()
    check_run(tiny, tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("mistral", {"model_type": "mixtral"}, '"mixtral"; Troupe needs "deepseek_v3" or "gemma3" or "gemma3_text"'),
        ("mistral", {"sliding_window": 0}, '"sliding_window" is 0'),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "no sliding window is set"),
        ("smollm3", {"no_rope_layers": [1]}, "for each of the 2 layers"),
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "a multiple of linear_num_key_heads"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(tmp_path, family, changes, words):
    model = save_model(tmp_path / "model", family)
    edit_json(model / "config.json", **changes)
    assert words in troupe("check", write_run(tmp_path, model), status=2).stderr


def test_overrides_reach_the_workers_a_resume_and_the_trained_model(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 300.0}
    model = save_model(tmp_path / "model", "qwen3", rope_parameters=rope, max_window_layers=1)
    # As Qwen's own pages spell it, on a file that spells it otherwise.
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    overrides = SLIDING | {"rope_scaling": scaling}
    meant = {"rope_parameters": rope | scaling | {"rope_type": "yarn"}, "max_window_layers": 1} | SLIDING
    expected = save_model(tmp_path / "expected", "qwen3", **meant)
    run = write_run(tmp_path, model, ROWS, **SECTIONS | {"algorithm": {"group_size": 4, "kl_coef": 0.1}})
    edit_json(run, model={"path": str(model), "config_overrides": overrides})
    troupe("launch", run, "--set", "trainer.steps=1")
    troupe("train", run)
    check_run(expected, tmp_path / "run")

    configs = [load_model(folder).config for folder in (expected, tmp_path / "run/final")]
    for key in ("rope_parameters", "layer_types", "sliding_window"):
        assert getattr(configs[0], key) == getattr(configs[1], key)
    change = ["--set", "model.config_overrides.sliding_window=9", "--allow-changes"]
    assert "model.config_overrides cannot change" in troupe("train", run, *change, status=2).stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.config_overrides": {"max_position_embedings": 64}}, '"max_position_embedings" is not in'),
        ({"model.config_overrides.sliding_window": 7}, "no effect on this llama model"),
        ({"model.config_overrides.hidden_act": "relu"}, 'with model.config_overrides: "hidden_act" is "relu"'),
        ({"model.config_overrides": [1]}, "must be an object"),
        ({"model.template_arguments.enable_thinking": "false"}, "without quotes"),
        ({"model.template_arguments.messages": []}, 'sets "messages" itself'),
    ],
)
def test_an_override_or_argument_that_would_mislead_is_refused(tmp_path, tiny, settings, words):
    assert words in troupe("check", write_run(tmp_path, tiny), *sets(settings), status=2).stderr

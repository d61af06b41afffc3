"""What `troupe check` says of hardware that is not here. `scripts/bench memory predict` measures its figures."""

import json
import re
import shlex
import shutil

import pytest
from support import troupe, write_run


@pytest.fixture
def large_run(tmp_path, tiny):
    """Qwen2.5-7B's shape, without its weights."""
    model = tmp_path / "model"
    model.mkdir()
    shutil.copy(tiny / "tokenizer.json", model)
    config = {"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
    config |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    sections = {"trainer": {"prompts_per_step": 64}, "rollout": {"max_new_tokens": 512}}
    return write_run(tmp_path, model, **sections), "--set", "model.random_weights=true"


def figure(text, line, name):
    return int(re.search(rf"^  {line} .*?\b{name} (\d+)", text, re.MULTILINE)[1])


@pytest.mark.parametrize("hardware", [("--device-gib", 80), ("--device-gib", 40), ("--host-gib", 96)])
def test_the_settings_that_it_names_make_the_run_fit(large_run, hardware):
    said = troupe("check", *large_run, *hardware).stdout
    assert "does not fit" in said
    settings = shlex.split(said.splitlines()[-1])
    assert "It fits" in troupe("check", *large_run, *hardware, *settings).stdout
    for spare in range(0, len(settings), 2):
        fewer = settings[:spare] + settings[spare + 2 :]
        if "offload" not in settings[spare + 1]:
            assert "does not fit" in troupe("check", *large_run, *hardware, *fewer).stdout


def test_it_says_so_when_no_layout_fits(large_run):
    assert "rollout.tensor_parallel=4" in troupe("check", *large_run, "--device-gib", 8).stdout
    assert "A sampler's weights alone are too much" in troupe("check", *large_run, "--device-gib", 2).stdout
    said = troupe("check", *large_run, "--device-gib", 640, "--host-gib", 64, "--set", "cluster.colocate=true").stdout
    assert "does not fit in 90% of a host of 64.0 GiB, and no layout" in said


def test_state_is_counted_from_the_shape(large_run):
    whole = 7_615_616_512 * 4 / 2**20
    said = troupe("check", *large_run).stdout
    assert figure(said, "trainer", "optimizer") == round(2 * whole)
    layout = ["--set", "trainer.ranks=8", "--set", "trainer.tensor_parallel=2", "--set", "trainer.shard=full"]
    assert figure(troupe("check", *large_run, *layout).stdout, "trainer", "weights") == pytest.approx(whole / 8, 1e-3)
    said = troupe("check", *large_run, "--set", "lora.rank=8", "--set", "algorithm.kl_coef=0.1").stdout
    assert figure(said, "trainer", "weights") < 1.01 * whole
    assert figure(said, "rollout", "shadow") < 0.01 * whole

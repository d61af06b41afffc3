"""Tokenizers against the tokenizers library, and chat templates against transformers."""

import itertools
import json
import random
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from callers import TEMPLATES
from chat import user
from support import ROOT, edit_json, json_lines, read_lines, save_model, troupe, write_lines, write_run
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ["the", " the", "cat", " ", "  ", "\n", "\t", "é", "語", "🦙", "▁", "12", "<s>", "</s>", "<tag>", "<0x41>", "."]
LLAMA_DECODER = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
METASPACE_DECODER = [decoders.Metaspace(), decoders.ByteFallback(), decoders.Fuse()]
KINDS = {
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None, LLAMA_DECODER),
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), LLAMA_DECODER),
    "split": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="always"), METASPACE_DECODER),
    "gemma": (normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous"), LLAMA_DECODER[:-1]),
    "no prefix": (None, pre_tokenizers.Metaspace(prepend_scheme="never", split=False), LLAMA_DECODER[:-1]),
}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds <é>.", "parameters": {"type": "object"}}}
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "<é>"}}}
CHATS = [
    [user(" 1 + 1?\n")],
    [{"role": "system", "content": "Be brief."}, user("Hi"), {"role": "assistant", "content": ""}, user("語")],
    [user("Hi"), {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}, user("Why?")],
    *(
        [
            user("Add."),
            {"role": "assistant", "content": "", "tool_calls": [CALL]} | {key: f"A {key}." for key in keys.split()},
            {"role": "tool", "content": "2", "tool_call_id": CALL["id"]},
        ]
        for keys in ("reasoning_content", "thinking", "reasoning", "reasoning thinking reasoning_content")
    ),
]
# TRL ships these models' templates.
PUBLISHED_TEMPLATES = (
    "deepseek_r1_distill deepseekv3 gemma3 glm4moe gptoss llama3 llama3_1 llama3_2 mistral qwen2_5 qwen3 qwen3_5_think "
    "qwen3_coder qwen3_instruct_2507 smollm2"
)


def byte_fallback_model(folder, kind):
    """Its merges are learned from some of the parts, so the others fall back on bytes."""
    learner, texts = Tokenizer(models.BPE()), random.Random(0)
    learner.normalizer = normalizers.Replace(" ", "▁")
    corpus = ["".join(texts.choices([*PARTS[:5], "é", "12", "."], k=8)) for _ in range(200)]
    learner.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=300, max_token_length=8, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary, merges = {token: i for i, token in enumerate(tokens)}, [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer, steps = KINDS[kind]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.add_tokens([AddedToken("<tag>", normalized=True)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    save_model(folder, "mistral", vocab_size=len(tokens) + 20, bos_token_id=1, eos_token_id=2, pad_token_id=None)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_byte_fallback_gives_the_ids_and_the_text_of_the_reference(tmp_path, kind):
    tokenizer, draws = byte_fallback_model(tmp_path / "model", kind), random.Random(1)
    texts = ["".join(draws.choices(PARTS, k=draws.randrange(10))) for _ in range(400)]
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "." + text, "completion": text} for text in texts])
    scored = json_lines(troupe("logprobs", "--model", tmp_path / "model", "--data", data).stdout)
    for text, row in zip(texts, scored, strict=True):
        assert row["prompt_ids"] == tokenizer.encode("." + text).ids
        assert row["completion_ids"] == tokenizer.encode(text, add_special_tokens=False).ids

    options = ["--prompt", "the", "--samples", 300, "--max-new-tokens", 10, "--temperature", 3, "--json"]
    sampled = json_lines(troupe("generate", "--model", tmp_path / "model", *options).stdout)
    assert [row["text"] for row in sampled] == tokenizer.decode_batch([row["completion_ids"] for row in sampled])


def tokenizer_from_the_hub(name):
    try:
        return huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"needs the tokenizer of {name} from the hub: {error}")


def check_ids(tmp_path, file):
    draws = random.Random(2)
    tokenizer = Tokenizer.from_file(file)
    model = save_model(tmp_path / "model", vocab_size=tokenizer.get_vocab_size())
    shutil.copyfile(file, model / "tokenizer.json")
    (model / "tokenizer_config.json").write_text("{}")
    parts = [*PARTS, "'ll", "I'M", "2024", "\r\n", "\u00a0", "<|endoftext|>", "naïve", "Привет", "def f(x):", "://"]
    parts += ["e\u0301", "हिन्दी"]
    texts = ["".join(draws.choices(parts, k=draws.randrange(1, 12))) for _ in range(300)]
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": ".", "completion": text} for text in texts])
    scored = json_lines(troupe("logprobs", "--model", model, "--data", data).stdout)
    assert [row["completion_ids"] for row in scored] == [one.ids for one in tokenizer.encode_batch(texts)]


@pytest.mark.parametrize("name", [SMOLLM2, "distilbert/distilgpt2", "Qwen/Qwen3-0.6B"])
def test_a_real_tokenizer_gives_the_ids_of_the_reference(tmp_path, name):
    check_ids(tmp_path, tokenizer_from_the_hub(name))


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "Qwen3_5Tokenizer"])
def test_qwens_normalizer_and_split_give_the_ids_of_the_reference(tmp_path, kind):
    bpe = json.loads(Path(tokenizer_from_the_hub(SMOLLM2)).read_text())["model"]
    tokenizer = getattr(transformers, kind)(bpe["vocab"], [tuple(pair.split()) for pair in bpe["merges"]])
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    check_ids(tmp_path, str(tmp_path / "tokenizer.json"))


def test_a_stop_string_matches_across_byte_fallback_tokens(tmp_path):
    tokenizer = byte_fallback_model(tmp_path / "model", "mistral")
    options = ["--model", tmp_path / "model", "--prompt", "the", "--samples", 200, "--max-new-tokens", 20, "--json"]
    free = json_lines(troupe("generate", *options).stdout)
    stopped = json_lines(troupe("generate", *options, "--stop", "e c").stdout)
    for whole, row in zip(free, stopped, strict=True):
        assert row["text"] == whole["text"].split("e c")[0]
        assert (row["stop"] == "stop_string") == ("e c" in whole["text"])
        assert "e c" not in tokenizer.decode(row["completion_ids"][:-1])
    ends = [tokenizer.id_to_token(row["completion_ids"][-1]) for row in stopped if row["stop"] == "stop_string"]
    assert any("e▁c" not in token for token in ends), "no stop string spans two tokens"


def smollm3_template():
    renders = ROOT / "../shared/data/chat_renders.json"
    if not renders.exists():
        pytest.skip("needs ../shared/data/chat_renders.json")
    return json.loads(renders.read_text())["HuggingFaceTB/SmolLM3-3B"]["template"]


@pytest.mark.parametrize(
    "template", [(TEMPLATES / "qwen3.jinja").read_text, smollm3_template], ids=["qwen3", "smollm3"]
)
def test_template_arguments_render_as_in_transformers(tmp_path, tiny, template):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "chat_template.jinja").write_text(template())
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(model), [{"role": "user", "content": "1 + 1?"}]
    prompts = []
    for arguments in ({}, {"enable_thinking": False}, {"enable_thinking": False, "tools": TOOLS}):
        options = ["--template-arguments", json.dumps(arguments), "--max-new-tokens", 1, "--json"]
        (row,) = json_lines(troupe("generate", "--model", model, "--chat", "--prompt", "1 + 1?", *options).stdout)
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments).input_ids
        assert row["prompt_ids"] == expected
        prompts.append(tuple(expected))
    assert len(set(prompts)) == 3


@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES.split())
def test_a_published_template_renders_as_in_transformers(tmp_path, tiny, name):
    model = shutil.copytree(tiny, tmp_path / "model")
    shutil.copyfile(TEMPLATES / f"{name}.jinja", model / "chat_template.jinja")
    edit_json(model / "tokenizer_config.json", bos_token="<|endoftext|>")
    edit_json(model / "config.json", max_position_embeddings=4096)
    tokenizer, rows, expected = transformers.AutoTokenizer.from_pretrained(model), [], []
    for messages, tools, thinks in itertools.product(CHATS, [None, TOOLS], [True, False]):
        arguments = {"enable_thinking": thinks, "date_string": "1 May 2025"}
        # These templates raise an error on such a call.
        if messages[-1]["role"] == "tool" and name in ("deepseekv3", "gemma3", "mistral"):
            continue
        ids = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, **arguments).input_ids
        rows.append({"prompt": messages, "tools": tools, "chat_template_kwargs": arguments, "completion": "x"})
        expected.append(ids)
    scored = troupe("logprobs", "--model", model, "--data", write_lines(tmp_path / "rows.jsonl", rows)).stdout
    assert [row["prompt_ids"] for row in json_lines(scored)] == expected


def test_a_run_keeps_its_template_and_arguments_through_a_resume(tmp_path, tiny):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].function.name }} {{ mood }}")
    run = write_run(tmp_path, model, [{"prompt": [{"role": "user", "content": "hi"}]}])
    arguments = [
        "--set",
        "model.template_arguments.mood=calm",
        "--set",
        f"model.template_arguments.tools={json.dumps(TOOLS)}",
    ]
    for steps in (1, 2):
        troupe("train", run, *arguments, "--set", f"trainer.steps={steps}")
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(tiny), read_lines(tmp_path / "run/rollouts.jsonl")
    assert {(row["step"], tokenizer.decode(row["prompt_ids"])) for row in rows} == {(1, "add calm"), (2, "add calm")}

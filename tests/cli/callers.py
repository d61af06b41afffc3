"""Builds small models whose few likely tokens are whole calls of tools."""

import json
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from support import edit_json, load_model, save_model

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
BRIEF = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant: "


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_caller(folder, calls, template=BRIEF, end="<|im_end|>", family="llama"):
    """Saves a model that says one of `calls`, "x" or `end`, each about as likely."""
    model, tokenizer = load_model(save_model(folder, family)), transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": end})
    tokenizer.add_tokens(calls)
    tokenizer.chat_template = template
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 20
        model.model.norm.weight[0] = 1 if family == "llama" else 0
        model.lm_head.weight *= 0.3
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.convert_tokens_to_ids([*calls, "x", end]), 0] = 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=tokenizer.eos_token_id)
    return folder

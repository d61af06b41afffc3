"""Decodes the standard step's groups in llama.cpp, sampling included. Runs in cmake/environment-llama.yml.

Prints one JSON line: tokens per second by format and batch, each with the fastest of llama.cpp's settings. Those are
flash attention on or off, and one cache or several. The batch is built through the C API, and the sampler has one
thread.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import harness
import llama_cpp as llama
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
from safetensors.numpy import load_file

GROUP_SIZE, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 96, 64
FORMATS = ("F32", "F16", "BF16", "Q8_0", "Q4_0")


def write_gguf(folder: Path, kind: str, path: Path) -> None:
    """Writes a Llama as a GGUF file, without its tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, stored in load_file(folder / "model.safetensors").items():
        values = stored.astype("float32")
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, where transformers pairs the two halves of a head.
            values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        dtype = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quants.quantize(values, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run_batch(context: Any, rows: list[tuple[int, int, list[int], bool]]) -> None:
    """Each row is a token, its position, its sequences, and whether its logits are wanted."""
    batch = llama.llama_batch_init(len(rows), 0, GROUP_SIZE)
    batch.n_tokens = len(rows)
    for i, (token, position, sequences, wanted) in enumerate(rows):
        batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.logits[i] = token, position, len(sequences), wanted
        for j, sequence in enumerate(sequences):
            batch.seq_id[i][j] = sequence
    if llama.llama_decode(context, batch) != 0:
        raise RuntimeError("llama_decode failed")
    llama.llama_batch_free(batch)


def tokens_per_second(model: Any, batch: int, flash: bool, unified: bool, steps: int) -> float:
    """With `unified`, all sequences have one cache, in which a group shares its prompt."""
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = batch * (PROMPT_TOKENS + COMPLETION_TOKENS), batch
    settings.n_threads = settings.n_threads_batch = harness.CORES
    settings.flash_attn_type, settings.kv_unified, settings.no_perf = int(flash), unified, True
    context = llama.llama_init_from_model(model, settings)
    sampler = llama.llama_sampler_init_dist(0)
    generator = random.Random(0)
    for first in range(0, batch, GROUP_SIZE):
        run_batch(context, [(generator.randrange(1000), i, [first], False) for i in range(PROMPT_TOKENS)])
        for other in range(first + 1, first + GROUP_SIZE):
            llama.llama_memory_seq_cp(llama.llama_get_memory(context), first, other, -1, -1)
    tokens, started = list(range(batch)), 0.0
    for step in range(steps + 1):
        run_batch(context, [(token, PROMPT_TOKENS + step, [i], True) for i, token in enumerate(tokens)])
        tokens = [llama.llama_sampler_sample(sampler, context, i) for i in range(batch)]
        started = started or time.perf_counter()
    seconds = time.perf_counter() - started
    llama.llama_sampler_free(sampler)
    llama.llama_free(context)
    return batch * steps / seconds


def at_its_best(model: Any, batch: int) -> float:
    choices = itertools.product((False, True), repeat=2)
    flash, unified = max(choices, key=lambda choice: tokens_per_second(model, batch, choice[0], choice[1], 8))
    rate = median(tokens_per_second(model, batch, flash, unified, COMPLETION_TOKENS - 1) for _ in range(3))
    harness.say(f"  batch {batch}: {rate:.0f} tokens/s, flash attention {flash}, one cache {unified}")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("batches", type=int, nargs="+")
    arguments = parser.parse_args()
    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    harness.say(llama.llama_print_system_info().decode())
    rates = {}
    for kind in FORMATS:
        harness.say(f"llama.cpp in {kind}")
        with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
            write_gguf(arguments.model, kind, path := Path(folder) / "model.gguf")
            model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
            rates[kind] = {batch: at_its_best(model, batch) for batch in arguments.batches}
            llama.llama_model_free(model)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()

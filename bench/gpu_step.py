"""Times a whole GRPO step in Troupe and in a plain transformers loop, on one device. scripts/gpu-check runs it.

gpu_step.py prepare TOKENIZER FOLDER...   writes models without weights, in the shapes that the folders are named for
gpu_step.py race FOLDER TROUPE            runs both contestants
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from harness import sets
from tokenizers import Tokenizer

QWEN = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151936,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}
SHAPES = {
    "0.5B": {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14},
    "1.5B": {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12},
    "small": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
}
TIMED_STEPS = 3


def prepare(tokenizer_file: Path, folder: Path) -> None:
    """Writes a model without weights, the prompts and the run file, which the peer reads too."""
    is_small = folder.name == "small"
    prompts, prompt_tokens, completion_tokens = (2, 8, 8) if is_small else (32, 128, 512)
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    size = tokenizer.get_vocab_size()
    folder.mkdir()
    shutil.copyfile(tokenizer_file, folder / "tokenizer.json")
    config = QWEN | SHAPES[folder.name] | ({"vocab_size": size} if is_small else {})
    (folder / "config.json").write_text(json.dumps(config))

    pieces = [piece for token in range(size) if (piece := tokenizer.decode([token])).strip().isalnum()]
    words = [piece for piece in pieces if piece.isascii() and piece.startswith(" ")] or pieces
    generator = random.Random(0)
    rows = [{"prompt": "".join(generator.choices(words, k=prompt_tokens))} for _ in range(10 * prompts)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = {
        "model": {"path": ".", "random_weights": True, "device": os.environ["TROUPE_DEVICE"]},
        "data": {"train": "train.jsonl", "shuffle": False},
        # This matches a text of even length, so the reward is a fair coin.
        "reward": {"type": "regex", "pattern": r"(?s)\A(?:..)*(?!.)"},
        "algorithm": {"name": "grpo", "group_size": 8},
        "rollout": {"max_new_tokens": completion_tokens, "ignore_eos": True},
        "trainer": {"steps": 100, "prompts_per_step": prompts, "learning_rate": 1e-6},
    }
    (folder / "run.json").write_text(json.dumps(run))


def time_troupe(folder: Path, troupe: Path, name: str, staleness: int) -> float:
    """Times a step with default settings, omitting the first ones, which load the trainer and are sampled at once."""
    run_folder, untimed = folder / name, staleness + 1
    settings = {"sync.max_staleness": staleness, "run.dir": run_folder}
    metrics = run_folder / "metrics.jsonl"
    with subprocess.Popen([troupe, "train", folder / "run.json", *sets(settings)]) as job:
        while job.poll() is None and (not metrics.exists() or metrics.read_text().count("\n") < untimed + TIMED_STEPS):
            time.sleep(0.1)
        # After any other signal it would write a checkpoint of many gigabytes.
        job.kill()
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    steps = [json.loads(line) for line in lines[: untimed + TIMED_STEPS]]
    if len(steps) < untimed + TIMED_STEPS:
        sys.exit(f"Troupe ended with status {job.returncode} after {len(steps)} steps")
    print(*map(json.dumps, steps), sep="\n")
    shutil.rmtree(run_folder)
    seconds: float = (steps[-1]["elapsed_seconds"] - steps[untimed - 1]["elapsed_seconds"]) / TIMED_STEPS
    skipped = sum(step["equal_reward_groups"] for step in steps[untimed:])
    print(f"= Troupe, {name}: {seconds:.2f} s a step, with {skipped} groups skipped for their equal rewards")
    return seconds


def race(folder: Path, troupe: Path) -> None:
    modes = {"on-policy": 0, "asynchronous": 2}
    ours = {name: time_troupe(folder, troupe, name, staleness) for name, staleness in modes.items()}
    peer = [sys.executable, str(Path(__file__).with_name("plain_grpo.py")), str(folder / "run.json")]
    result = json.loads(subprocess.run(peer, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    seconds = result["sampling"] + result["training"]
    ratios = " and ".join(f"{seconds / own:.1f} ({name})" for name, own in ours.items())
    print(f"= transformers: {seconds:.2f} s, of which sampling takes {result['sampling']:.2f}. Ratio: {ratios}")


if __name__ == "__main__":
    paths = [Path(word) for word in sys.argv[2:]]
    if sys.argv[1] == "race":
        race(*paths)
    else:
        for model in paths[1:]:
            prepare(paths[0], model)

"""What PyTorch users do in place of Troupe's weight sync and gradient sum. Prints each repeat's seconds as JSON."""

import argparse
import ctypes
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from harness import ROOT
from safetensors import safe_open
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
Seconds = dict[str, list[float]]


def make_model(folder: Path) -> None:
    """Saves a Llama of 1 GiB in float32, with the tiny example's tokenizer."""
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 14, "num_attention_heads": 16}
    config = transformers.AutoConfig.for_model("llama", vocab_size=32768, tie_word_embeddings=True, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shutil.copy(ROOT / "examples/tiny-model/tokenizer.json", folder)


def load(folder: Path) -> Tensors:
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def timed(action: Callable[[], object], repeats: int, barrier: Callable[[], object] = lambda: None) -> list[float]:
    seconds = []
    for _ in range(repeats):
        barrier()
        started = time.perf_counter()
        action()
        barrier()
        seconds.append(time.perf_counter() - started)
    return seconds


def in_one_process(folder: Path, repeats: int) -> Seconds:
    source, target = load(folder), load(folder)
    size = sum(tensor.nbytes for tensor in source.values())
    left, right = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)

    def save_then_load() -> None:
        # The file goes into the page cache and out again without a sync, so the disk's speed does not count.
        path = folder / "peer.safetensors"
        save_file(source, path)
        with safe_open(path, "pt") as file:
            for name, tensor in target.items():
                tensor.copy_(file.get_tensor(name))
        path.unlink()

    return {
        "memcpy": timed(lambda: ctypes.memmove(left.data_ptr(), right.data_ptr(), size), repeats),
        "save_then_load": timed(save_then_load, repeats),
    }


def broadcast(folder: Path, repeats: int) -> Seconds:
    tensors = load(folder)
    return {"broadcast": timed(lambda: [dist.broadcast(t, 0) for t in tensors.values()], repeats, dist.barrier)}


class Touch(torch.nn.Module):  # type: ignore[misc]
    """Gives each parameter a gradient at almost no cost."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(tensors.values())

    def forward(self, scale: float) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum() * scale


def ddp(folder: Path, repeats: int) -> Seconds:
    model = torch.nn.parallel.DistributedDataParallel(Touch(load(folder)), gradient_as_bucket_view=True)

    def backward() -> float:
        loss = model(1.0)
        return timed(loss.backward, 1, dist.barrier)[0]

    # DDP lays its buckets out anew after the first step.
    synced = [backward() for _ in range(repeats + 1)][1:]
    with model.no_sync():
        alone = min(backward() for _ in range(repeats))
    buckets = torch.zeros(sum(weight.numel() for weight in model.parameters())).split(25 << 18)

    def all_reduce() -> None:
        for work in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
            work.wait()

    return {"ddp": [seconds - alone for seconds in synced], "gloo": timed(all_reduce, repeats, dist.barrier)}


def on_two_ranks(rank: int, measure: Callable[[Path, int], Seconds], folder: Path, repeats: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=2)
    seconds = measure(folder, repeats)
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["make_model", "in_one_process", "broadcast", "ddp"])
    parser.add_argument("model", type=Path)
    parser.add_argument("repeats", type=int, nargs="?")
    args = parser.parse_args()
    if args.job == "make_model":
        make_model(args.model)
    elif args.job == "in_one_process":
        print(json.dumps(in_one_process(args.model, args.repeats)))
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with tempfile.TemporaryDirectory() as store:
            measure = broadcast if args.job == "broadcast" else ddp
            torch.multiprocessing.spawn(on_two_ranks, (measure, args.model, args.repeats, store), nprocs=2)


if __name__ == "__main__":
    main()

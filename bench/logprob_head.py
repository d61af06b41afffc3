#!/usr/bin/env python3
"""Times the log-prob head, forward and backward, in Troupe and in plain torch on the same two cores.

The size is 2,048 tokens x 576 x 49,152, and the best of three passes counts. Plain torch gets the best of four
set-ups of allocator and BLAS. Memory is the peak beyond the inputs and their gradients.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import harness

TOKENS = 2048
HIDDEN = 576
VOCABULARY = 49152
REPEATS = 3


def memory_mib(field: str) -> float:
    """Returns one of the kernel's figures for this process. VmRSS is the current memory, and VmHWM is the peak."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def run_peer() -> None:
    """Prints the best time after a warm-up, and the peak memory beyond the inputs and their gradients."""
    # This is imported here to keep the parent small: its children's peak memory starts at its own.
    import torch

    torch.set_num_threads(harness.CORES)
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, HIDDEN).requires_grad_()
    weight = torch.randn(VOCABULARY, HIDDEN).mul_(0.02).requires_grad_()
    targets = torch.randint(VOCABULARY, (TOKENS,))
    upstream = torch.randn(TOKENS)
    baseline_mib = memory_mib("VmRSS") + (hidden.nbytes + weight.nbytes) / 2**20

    def forward_and_backward() -> float:
        started = time.perf_counter()
        logprobs = -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
        torch.autograd.grad(logprobs, (hidden, weight), upstream)
        return time.perf_counter() - started

    forward_and_backward()
    seconds = min(forward_and_backward() for _ in range(REPEATS))
    print(json.dumps({"seconds": seconds, "extra_mib": memory_mib("VmHWM") - baseline_mib}))


def measure(name: str) -> dict[str, float]:
    if name == "troupe":
        results = [harness.run([harness.built("bench_logprob_head")]).result()]
    else:
        # Which allocator wins depends on the machine, so the peer gets the best time and the least memory of all.
        allocators = [{}, harness.HUGE_PAGES, harness.tcmalloc(), harness.fastest_pytorch()]
        command = [sys.executable, __file__, "--peer"]
        results = [harness.run(command, variables).result() for variables in allocators]
    return {
        "seconds": min(result["seconds"] for result in results),
        "extra memory, MiB": min(result["extra_mib"] for result in results),
    }


def main() -> None:
    contestants = ("troupe", "torch")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=contestants, help="run just this one")
    parser.add_argument("--peer", action="store_true", help="measure torch in this process and print a JSON line")
    arguments = parser.parse_args()
    if arguments.peer:
        run_peer()
    else:
        harness.print_table({name: measure(name) for name in ([arguments.only] if arguments.only else contestants)})


if __name__ == "__main__":
    main()

"""Runs clang-tidy on every compiled file, and skips those that passed before with the same inputs."""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Clang does not know some of GCC's options, and a precompiled header would have to share the others.
DROPPED = ("-O", "--param", "-munroll", "-mvzeroupper", "-Winvalid-pch", "-Werror", "-fopenmp")
# FlashInfer calls the first three, which only nvcc declares. The last stands in for a template of FlashInfer's that we
# never run, and that lacks a `template` keyword which clang requires.
NVCC_FUNCTIONS = """
template <class A, class B> __host__ auto min(A a, B b) -> decltype(a + b);
template <class A, class B> __host__ auto max(A a, B b) -> decltype(a + b);
template <class T> __device__ T __ldca(const T* address);
struct __nv_bfloat16;
namespace flashinfer {
cudaError_t VariableLengthMergeStates(__nv_bfloat16*, float*, int*, __nv_bfloat16*, float*, unsigned, unsigned*,
                                      unsigned, unsigned, bool, cudaStream_t);
}
"""


def project_inputs(ninja: Path, build: Path) -> dict[Path, list[Path]]:
    """Returns the files of this checkout that each object was compiled from."""
    listing = subprocess.run([ninja, "-C", build, "-t", "deps"], check=True, capture_output=True, text=True).stdout
    inputs: dict[Path, list[Path]] = {}
    current: list[Path] = []
    for line in listing.splitlines():
        if not line.startswith(" "):
            current = inputs.setdefault(build / line.partition(":")[0], [])
        elif "include/libtorch/" not in line and not line.endswith((".gch", ".hxx")):
            path = Path(os.path.normpath(build / line.strip()))
            current += [path] if path.is_relative_to(ROOT) else []
    return inputs


def cuda_flags(nvcc_command: str, toolchain: Path, toolkit: Path, cache: Path) -> list[str]:
    """Returns clang's flags in place of nvcc's command. Clang compiles for the host, but still checks device code."""
    # Clang's CUDA prelude includes this header of cuRAND, which nothing here uses. So it holds what the prelude lacks.
    (cache / "cuda").mkdir(exist_ok=True)
    (cache / "cuda/curand_mtgp32_kernel.h").write_text(NVCC_FUNCTIONS)
    cuda = toolkit / "targets/x86_64-linux"
    flags = ["-xcuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90a", "-nocudalib", f"--cuda-path={cuda}"]
    flags += ["-std=c++20", "-Wno-unknown-cuda-version"]
    folders = (toolkit / "include", toolchain / "include", cuda / "include", cuda / "include/cccl", cache / "cuda")
    flags += [f"-isystem{folder}" for folder in folders]
    # CUTLASS asks for nvcc's version.
    flags += ["-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0", "-D__CUDACC_VER_BUILD__=0"]
    words = shlex.split(nvcc_command)
    # FlashInfer's own CCCL comes before the toolkit's, and neither is ours to lint.
    own = [f"-isystem{word[2:]}" if "/cccl/" in word else word for word in words if word.startswith("-I")]
    return own + flags + [f"-isystem{word}" for word in words if word.endswith("flashinfer/data/include")]


class Linter:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.lock = args, scratch, threading.Lock()
        self.inputs = project_inputs(args.toolchain / "bin/ninja", args.build)
        self.target = ["--target=x86_64-conda-linux-gnu", f"--gcc-toolchain={args.toolchain}"]
        self.target.append(f"--sysroot={args.toolchain}/x86_64-conda-linux-gnu/sysroot")
        self.precompiled = functools.cache(self.precompile)

    def precompile(self, header: str, flags: tuple[str, ...]) -> str:
        handle, output = tempfile.mkstemp(".pch", dir=self.scratch)
        os.close(handle)
        options = ["--no-default-config", "-w", "-fpch-instantiate-templates", "-xc++-header", header, "-o", output]
        subprocess.run([self.args.tidy.with_name("clang"), *flags, *options], check=True)
        return output

    def flags(self, entry: dict[str, str]) -> list[str]:
        if entry["file"].endswith(".cu"):
            return self.target + cuda_flags(entry["command"], self.args.toolchain, self.args.cuda, self.args.cache)
        words = shlex.split(entry["command"])
        flags = self.target + [word for word in words[1 : words.index("-o")] if not word.startswith(DROPPED)]
        if not flags[-1].endswith("cmake_pch.hxx"):
            return flags
        *flags, _, header = flags
        # These files use no precompiled header. That is cheap for them, and shows that they include what they use.
        if "/headers_plain.dir/" in header:
            return flags
        shared = tuple(flag for flag in flags if not flag.startswith(("-DTROUPE", "-DHWY", "-DTOOLCHAIN", "-I", "-W")))
        with self.lock:
            return [*flags, "-include-pch", self.precompiled(header, shared)]

    def passes(self, entry: dict[str, str]) -> bool:
        # The environments' folders are named by their content, so the two paths cover tools and libraries.
        digest = hashlib.sha256(f"{self.args.tidy} {entry['command']}".replace(str(ROOT), "").encode())
        for path in [ROOT / ".clang-tidy", *self.inputs[self.args.build / entry["output"]]]:
            digest.update(path.read_bytes())
        stamp = self.args.cache / digest.hexdigest()
        if stamp.exists():
            return True
        command = [self.args.tidy, "--quiet", entry["file"], "--", *self.flags(entry)]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if result.returncode == 0:
            stamp.touch()
        else:
            print(result.stdout, flush=True)
        return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--tidy", "--toolchain", "--build", "--cache"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--cuda", type=Path, help="the environment with CUDA's headers")
    parser.add_argument("--only", default="", help="a part of the paths, within the checkout, of the files to check")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    entries = json.loads((args.build / "compile_commands.json").read_text())
    entries = [entry for entry in entries if args.only in entry["file"].removeprefix(str(ROOT))]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failed = list(pool.map(Linter(args, Path(scratch)).passes, entries)).count(False)
    print(f"clang-tidy: {len(entries) - failed} of {len(entries)} files pass")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

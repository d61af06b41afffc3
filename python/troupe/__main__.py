"""Finds PyTorch's libraries, and then becomes the compiled program. Nothing of Python stays in the process."""

import os
import signal
import sys
from importlib import metadata
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# Each path is listed under the package that installs it, and is relative to the folder of installed packages.
LIBRARIES = {
    "torch": "torch/lib/libtorch_cuda.so",
    "nvidia-cuda-runtime": "nvidia/cu13/lib/libcudart.so.13",
    "nvidia-cudnn-cu13": "nvidia/cudnn/lib/libcudnn.so.9",
    "nvidia-nccl-cu13": "nvidia/nccl/lib/libnccl.so.2",
}


def library_folders() -> list[Path]:
    """Returns the folders of PyTorch's libraries. Exits unless they are those that Troupe was compiled for."""
    (required,) = (one for one in metadata.requires("troupe") or [] if one.startswith("torch"))
    mend = f"Install PyTorch's default build, which is for CUDA 13: pip install --force-reinstall {required}"
    try:
        version = metadata.version("torch")
        if f"torch=={version.partition('+')[0]}" != required:
            sys.exit(f"troupe: this Python has PyTorch {version}, which Troupe was not compiled for. {mend}")
        files = [Path(str(metadata.distribution(name).locate_file(file))) for name, file in LIBRARIES.items()]
    except metadata.PackageNotFoundError as error:
        sys.exit(f"troupe: this Python lacks the package {error.name}. {mend}")
    for file in files:
        if not file.exists():
            sys.exit(f"troupe: {file} is missing. {mend}")
    return [file.parent.resolve() for file in files]


def main() -> None:
    # The program finds what is installed beside this package by itself. Rewards inherit the variable, so it is set only
    # for the others.
    elsewhere = [str(folder) for folder in library_folders() if not folder.is_relative_to(PACKAGE.parent)]
    if elsewhere:
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [*elsewhere, os.environ.get("LD_LIBRARY_PATH")]))
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(PACKAGE / "bin/troupe")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()

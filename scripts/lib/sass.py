"""Checks the machine code of the Hopper kernels and of FlashInfer's. It needs cuobjdump and nvdisasm, but no GPU."""

import re
import subprocess
import sys
from collections import Counter
from itertools import product

EPILOGUES = ("TileSums", "TileGradient")
TILES = ((64, 256), (128, 192))
# These opcodes load by TMA, multiply matrices in a warpgroup, and hand registers over between the warps' roles.
NEEDED = ("UTMALDG", "HGMMA", "USETMAXREG")
# These opcodes multiply on tensor cores, and copy asynchronously into shared memory.
NEEDED_BY_FLASHINFER = ("HMMA", "LDGSTS")
# Local memory is where registers are spilled.
FORBIDDEN = ("LDL", "STL")


def opcodes_of(code: str) -> Counter[str]:
    return Counter(re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z0-9]+)", code, re.MULTILINE))


def faults_of(code: str) -> list[str]:
    opcodes = opcodes_of(code)
    print("  " + ", ".join(f"{opcodes[name]} {name}" for name in NEEDED + FORBIDDEN))
    faults = [f"no {name}" for name in NEEDED if not opcodes[name]]
    faults += [f"{name}: it spills registers" for name in FORBIDDEN if opcodes[name]]
    # Where ptxas cannot prove the accumulators safe, it waits after every product.
    if opcodes["HGMMA"] and len(re.findall(r"HGMMA.*gsb0", code)) == opcodes["HGMMA"]:
        faults.append("its products are serialized")
    return faults


def functions_in(path: str) -> list[str]:
    command = ["cuobjdump", "--dump-sass", "--gpu-architecture", "sm_90a", path]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split("Function : ")[1:]


def main() -> int:
    hopper, flashinfer = map(functions_in, sys.argv[1:])
    faults = []
    for epilogue, (rows, columns) in product(EPILOGUES, TILES):
        name = f"{epilogue} of {rows} x {columns}"
        print(f"the Hopper kernel with {name}:")
        found = [code for code in hopper if re.search(f"{epilogue}.*HeadTileILi{rows}E", code.partition("\n")[0])]
        faults += [f"{name}: {fault}" for fault in (faults_of(found[0]) if found else ["it is missing"])]
    kernels = [opcodes_of(code) for code in flashinfer if "PagedKVCacheKernel" in code.partition("\n")[0]]
    print(f"FlashInfer: {len(kernels)} kernels, of which {sum(bool(one['STL']) for one in kernels)} spill registers")
    if not kernels or not all(one[name] for one in kernels for name in NEEDED_BY_FLASHINFER):
        faults.append(f"a kernel of FlashInfer lacks one of {NEEDED_BY_FLASHINFER}")
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

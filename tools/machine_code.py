"""Prints a digest of the machine code of a sample of each kernel family. It needs no GPU.

Run it before and after a change that should leave the kernels alone, such as a renaming, and compare the two
outputs. A line starts with the kernel's place in the catalog, and the digest ignores names and line numbers.
"""

import argparse
import hashlib
import random
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import triton

from fp4kit.backends import aot
from fp4kit.backends.cuda.jit import compiler as nvrtc
from fp4kit.backends.triton import compiler as triton_compiler
from fp4kit.runtime.device import GpuFacts


def instructions(kernel: aot.Kernel, gpu: GpuFacts) -> list[str]:
    """The kernel's SASS with its encodings, or its AMD assembly."""
    if isinstance(kernel, nvrtc.Kernel):
        cubin = nvrtc.compile_kernel(kernel, gpu).cubin
    else:
        compiled = triton_compiler.compile_kernel(kernel, gpu.real_architecture)
        if gpu.is_amd:
            return re.findall(r"^\s+([a-z][^;\n]*?)\s*(?:;.*)?$", compiled.asm["amdgcn"], re.MULTILINE)
        cubin = compiled.asm["cubin"]
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True, stderr=subprocess.DEVNULL
        )
    return re.findall(r"^\s+/\*.*\*/$", listing, re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture")
    parser.add_argument("--language", choices=("cuda", "triton"), default="cuda")
    parser.add_argument("--family", default="", help="only the kernels whose name matches this expression")
    parser.add_argument("--dump", type=Path, help="write each kernel's instructions to a file in this folder")
    options = parser.parse_args()

    gpu = GpuFacts.typical(options.architecture)
    kernels = [kernel for kernel in aot.kernels(gpu) if aot.language(kernel) == options.language]
    families = defaultdict(list)
    for place, kernel in enumerate(kernels):
        families[kernel.name].append(place)
    for name, places in families.items():
        if not re.search(options.family, name):
            continue
        # The sample grows slowly with the family: 2 of 8 kernels, and 16 of 4096.
        size = round(len(places) ** (1 / 3))
        for place in sorted(random.Random(0).sample(places, max(size, min(len(places), 2)))):
            code = instructions(kernels[place], gpu)
            text = "\n".join(code)
            digest = hashlib.sha256(text.encode()).hexdigest()[:16]
            print(f"{place} {digest} {len(code)} {kernels[place]}", flush=True)
            if options.dump is not None:
                options.dump.mkdir(parents=True, exist_ok=True)
                (options.dump / f"{place}.txt").write_text(text)


if __name__ == "__main__":
    main()

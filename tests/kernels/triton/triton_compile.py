"""Compile what the launchers would launch, for a GPU that need not exist, and print the findings as JSON.

Run as `python triton_compile.py 80 90` without TRITON_INTERPRET. The real launchers run on meta tensors, so each kernel
gets the specialisation that it would get on the device.
"""

import json
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from structdrop_fast._ir.cores import TensorType
from structdrop_fast._kernels.checks import mask_op
from structdrop_fast._kernels.gpu.triton.mask.plan import Window
from structdrop_fast._kernels.gpu.triton.target import TARGET as TRITON
from structdrop_fast._keys import Mask, MaskSpec


class Variant(NamedTuple):
    spec: MaskSpec
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    listed: bool = False  # the draw has offsets
    strata: int = 0


def block(dims, size, **options):
    return MaskSpec("block", dims, size, **options)


ELEMENT, CHANNEL, LAYER = MaskSpec("element"), MaskSpec("channel", 2), MaskSpec.layer("row")
VARIANTS = {
    "element": Variant(ELEMENT, (8192, 64, 32, 32), torch.bfloat16, True),
    "element-wide": Variant(ELEMENT, (2, 40, 1 << 31), torch.float16, False),
    "element-odd": Variant(ELEMENT, (64, 512, 7, 7), torch.float64, False),
    "channel": Variant(CHANNEL, (64, 256, 14, 14), torch.bfloat16, True),
    "layer": Variant(LAYER, (64, 197, 768), torch.float32, False),
    "block": Variant(block(2, 3), (8192, 64, 32, 32), torch.bfloat16, True),
    "block-contiguous": Variant(block(2, 7), (64, 64, 56, 56), torch.bfloat16, False),
    "block-counted": Variant(block(2, 2, count_kept=True), (64, 24, 14, 14), torch.float32, True),
    "block-listed": Variant(block(2, 3), (64, 64, 32, 32), torch.bfloat16, True, listed=True),
    "block-stored": Variant(block(3, 3), (2, 32, 16, 64, 64), torch.float64, True),
    "stratified": Variant(CHANNEL, (64, 256, 14, 14), torch.bfloat16, True, strata=30),
}


class Driver:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0


def launches(variant, p=0.1, site=0, examples=None, samples=1):
    """The compiled kernels that one call would run."""
    kernels = []
    run = JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **options: kernels.append(run(self, *args, warmup=True, **options))
    shape = (examples or variant.shape[0], *variant.shape[1:])
    with torch.device("meta"):
        x = torch.empty(shape, dtype=variant.dtype)
        out = torch.empty(samples * shape[0], *shape[1:], dtype=variant.dtype)
        strata = variant.strata and variant.strata + samples - 1
        state = torch.empty(3 + variant.listed * shape[0], dtype=torch.int64)
    mask = Mask.of(variant.spec, p, shape, samples, site, False, strata)
    scales = None if mask.eps is None else TRITON.count_dropped(mask, state).double()
    TRITON.bind_mask(mask_op(TensorType.of(x), mask))(x, out, variant.channels_last, state, scales)
    JITFunction.run = run
    return kernels


def inspect(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack, local = (int(re.search(rf"\b{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": registers,
        "spilled": stack + local,
        "shared": kernel.metadata.shared,
        "loads": access_bits(ptx, "ld"),
        "stores": access_bits(ptx, "st"),
        # A Philox call multiplies by this constant ten times; the first product is the same for all words.
        "words_per_thread": len(re.findall(rf"\bmul\.\S+\s.*, ({0xCD9E8D57}|{0xCD9E8D57 - 2**32});", ptx)) // 9,
        "threads": 32 * kernel.metadata.num_warps,
        "window": next((c.pixels * c.groups for c in kernel.src.constants.values() if isinstance(c, Window)), 0),
    }


def access_bits(ptx, operation):
    """The width of each access to global memory."""
    accesses = re.findall(rf"\b{operation}\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    return [int(count or 1) * int(bits) for count, bits in accesses]


def report(variant):
    kernels = launches(variant)
    others = [
        launches(variant, p=0.0, site=1, examples=1),
        launches(variant, p=0.75, site=16, examples=17, samples=16),
        launches(variant, p=1.0, site=2**32 - 1, examples=48, samples=3),
    ]
    return {"kernels": [inspect(kernel) for kernel in kernels], "reused": all(other == kernels for other in others)}


if __name__ == "__main__":
    reports = {}
    for capability in sys.argv[1:]:
        triton.runtime.driver.set_active(Driver(int(capability)))
        reports[capability] = {name: report(variant) for name, variant in VARIANTS.items()}
    print(json.dumps(reports))

"""Compile the convolution's kernels as their launchers would, for a GPU that need not exist, and print JSON.

Run as `python triton_conv_compile.py 80 90` without TRITON_INTERPRET, and with tests/ in PYTHONPATH. The variants
cover each kernel, dtype and size of tile.
`--sweep` crosses the dtypes, widths and kernels in their place, which takes minutes.
"""

import itertools
import json
import re
import sys
from typing import NamedTuple
from unittest import mock

import torch
import triton
from calls import ConvCall, DropCall, Geometry
from triton.runtime.jit import JITFunction
from triton_compile import Driver, access_bits, inspect

from structdrop_fast._ir.ops import Pipeline
from structdrop_fast._kernels.gpu.triton.conv import kept_plan
from structdrop_fast._kernels.gpu.triton.target import TARGET as TRITON
from structdrop_fast._keys import Mask, MaskSpec

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BLOCK, CHANNEL, LAYER = MaskSpec("block", 2, 3), MaskSpec("channel", 2), MaskSpec.layer("batch")
KERNELS = ("conv_kernel", "input_gradient_kernel", "weight_gradient_kernel")
PACKING = {"kept": "conv_kernel", "pack": "pack_kernel", "list": "list_kernel"}  # jobs that look at one kernel of three


class Variant(NamedTuple):
    job: str
    dtype: torch.dtype
    channels: tuple[int, int]
    taps: int = 3
    stride: int = 1
    size: int = 32  # 64 rows of this take large tiles, and of 4 small ones; Triton compiles a 1 in as a constant
    spec: MaskSpec = BLOCK
    tf32: bool = True
    bare: bool = False  # no activation and no epilogue
    activation: str = "relu"


VARIANTS = {
    "bf16": Variant("conv", BF16, (128, 128)),
    "fp16-small": Variant("conv", FP16, (256, 512), taps=1, stride=2, size=1, spec=LAYER, bare=True),
    "tf32": Variant("conv", FP32, (64, 128), stride=2, spec=CHANNEL),
    "ieee": Variant("conv", FP32, (64, 64), tf32=False, spec=BLOCK._replace(count_kept=True)),
    "odd": Variant("conv", BF16, (3, 21)),
    "silu": Variant("conv", BF16, (128, 128), activation="silu"),
    "kept-bf16": Variant("kept", BF16, (256, 256), spec=CHANNEL),
    "pack": Variant("pack", BF16, (256, 256), spec=CHANNEL),
    "input-bf16": Variant("input", BF16, (128, 256), stride=2),
    "input-tf32-small": Variant("input", FP32, (64, 64), size=4, spec=CHANNEL),
    "weight-fp16": Variant("weight", FP16, (128, 128)),
    "weight-tf32": Variant("weight", FP32, (64, 64), taps=1, stride=2, spec=CHANNEL),
}


def sweep() -> dict[str, Variant]:
    precisions = {"bf16": (BF16, True), "fp16": (FP16, True), "tf32": (FP32, True), "ieee": (FP32, False)}
    widths = {"wide": (256, 256), "64": (64, 64), "narrow": (16, 24), "odd": (35, 70)}
    variants = {}
    for job, precision, width in itertools.product(("conv", "input", "weight"), precisions, widths):
        dtype, tf32 = precisions[precision]
        variants[f"{job}-{precision}-{width}"] = Variant(job, dtype, widths[width], tf32=tf32)
        if precision == "bf16" and width == "64":
            variants[f"{job}-one-cell"] = Variant(job, dtype, widths[width], size=1, spec=LAYER)
        if job != "weight" and width == "wide" and tf32:
            variants[f"{job}-{precision}-small"] = Variant(job, dtype, widths[width], size=4)
    for job, precision, width in itertools.product(("kept", "pack"), precisions, ("wide", "odd")):
        dtype, tf32 = precisions[precision]
        variants[f"{job}-{precision}-{width}"] = Variant(job, dtype, widths[width], spec=CHANNEL, tf32=tf32)
    variants["kept-small"] = Variant("kept", BF16, (512, 512), size=4, spec=CHANNEL)
    variants["pack-bare"] = Variant("pack", BF16, (256, 256), spec=CHANNEL, bare=True)
    variants["list"] = Variant("list", BF16, (256, 256), spec=CHANNEL)
    variants["list-most"] = Variant("list", BF16, (kept_plan.MOST_CHANNELS, 8), spec=CHANNEL)
    return variants


def launch(variant: Variant, examples: int, samples: int, p: float) -> None:
    (inputs, outputs), packs, gradient = variant.channels, variant.job in PACKING, variant.job in ("input", "weight")
    examples, samples = (examples * samples, 1) if gradient else (examples, samples)
    x = torch.empty(examples, inputs, variant.size, variant.size, dtype=variant.dtype)
    weight = torch.empty(outputs, inputs, variant.taps, variant.taps, dtype=variant.dtype)
    before = DropCall(Mask.of(variant.spec, p, x.shape, samples, shared=packs), torch.empty(3, dtype=torch.int64))
    conv = ConvCall(x, weight, Geometry((variant.stride,) * 2, (variant.taps // 2,) * 2), before)
    if not (variant.bare or gradient):
        before = before._replace(scale=torch.empty(inputs), shift=torch.empty(inputs), activation=variant.activation)
        rows = Mask.of(MaskSpec.layer("row"), p, (examples, 1), samples, shared=packs)
        after = torch.empty(outputs), torch.empty(outputs), rows, x.new_empty(conv.shape), variant.activation
        conv = ConvCall(*conv[:3], before, *after)
    call = conv.gradient_calls(x.new_empty(conv.shape))[variant.job == "weight"] if gradient else conv.call()
    call.launch(TRITON.bind(TRITON.plan(Pipeline.of(call.op))._replace(details=packs)))


def compiled(variant: Variant, examples: int = 64, samples: int = 1, p: float = 0.1) -> triton.compiler.CompiledKernel:
    """The kernel that one call would run, after those that draw its masks. Of two packs, the input's."""
    launches, run = [], JITFunction.run
    names = (PACKING[variant.job],) if variant.job in PACKING else KERNELS

    def compile_only(self: JITFunction, *args: object, warmup: bool, **options: object) -> None:
        if self.__name__ in names:
            launches.append(lambda: run(self, *args, warmup=True, **options))

    torch.backends.cudnn.conv.fp32_precision = "tf32" if variant.tf32 else "ieee"
    with mock.patch.object(JITFunction, "run", compile_only), torch.device("meta"):
        launch(variant, examples, samples, p)
    assert len(launches) == (2 if variant.job == "pack" else 1)
    return launches[-1]()


def wgmmas(ptx: str) -> list[tuple[str, str]]:
    """Where the wgmmas read A, and whether they are awaited or still in flight at the next branch."""
    found = set()
    for product in re.finditer(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*(\{?)", ptx):  # a list in braces is registers
        end = re.search(r"(wgmma\.wait_group\S*\s+0;)|\b(?:bra|ret)\b", ptx[product.end() :])
        found.add(("registers" if product[1] else "shared", "awaited" if end[1] else "in flight"))
    return sorted(found)


def report(variant: Variant) -> dict[str, object]:
    kernel = compiled(variant)
    ptx = kernel.asm["ptx"]
    copies = [
        8 * int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global\S* .*?\], \[.*?\], (\w+)", ptx)
    ]
    return inspect(kernel) | {
        "loads": access_bits(ptx, "ld") + copies,
        "pipelined": 128 in copies,
        "tensor_cores": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\.", ptx))),
        "tf32": "tf32" in "".join(re.findall(r"mma\S*", ptx)),
        "wgmmas": wgmmas(ptx),
        "reused": compiled(variant, 67, 3, 1.0) is kernel and compiled(variant, 80, 1, 0.0) is kernel,
    }


if __name__ == "__main__":
    variants = sweep() if "--sweep" in sys.argv else VARIANTS
    reports = {}
    for capability in filter(str.isdigit, sys.argv[1:]):
        triton.runtime.driver.set_active(Driver(int(capability)))
        reports[capability] = {name: report(variant) for name, variant in variants.items()}
    print(json.dumps(reports))

"""Compile the convolution's kernels as their launchers would, for a GPU that need not exist, and print JSON.

Run as `python triton_conv_compile.py 80 90` without TRITON_INTERPRET. The variants cover each kernel, dtype and size of
tile. `--sweep` crosses the dtypes, widths and kernels in their place, which takes minutes.
"""

import itertools
import json
import re
import sys
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.runtime.jit import JITFunction
from triton_compile import Driver, access_bits, inspect

from structdrop_fast._kernels import (
    Activation,
    Conv,
    ConvGeometry,
    Epilogue,
    Norm,
    Operands,
    Prologue,
    TensorType,
)
from structdrop_fast._kernels.descriptions import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT
from structdrop_fast._kernels.triton.conv import (
    kept_plan,
)
from structdrop_fast._kernels.triton.conv import launch as launchers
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
    spec: MaskSpec | None = BLOCK
    tf32: bool = True
    x_dtype: torch.dtype | None = None
    bare: bool = False  # no activation and no epilogue
    activation: Activation = Activation.RELU


VARIANTS = {
    "bf16": Variant("conv", BF16, (128, 128)),
    "fp16-small": Variant("conv", FP16, (256, 512), taps=1, stride=2, size=1, spec=LAYER, bare=True),
    "tf32": Variant("conv", FP32, (64, 128), stride=2, spec=None),
    "ieee": Variant("conv", FP32, (64, 64), tf32=False, spec=BLOCK._replace(count_kept=True)),
    "autocast-odd": Variant("conv", BF16, (3, 21), x_dtype=FP32),
    "autocast-bare": Variant("conv", BF16, (32, 32), size=4, spec=None, x_dtype=FP32, bare=True),
    "silu": Variant("conv", BF16, (128, 128), activation=Activation.SILU),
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
    variants = {"autocast": Variant("conv", BF16, (256, 256), x_dtype=FP32)}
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
    variants["pack-autocast"] = Variant("pack", BF16, (256, 256), spec=CHANNEL, x_dtype=FP32)
    variants["pack-bare"] = Variant("pack", BF16, (256, 256), spec=CHANNEL, bare=True)
    variants["list"] = Variant("list", BF16, (256, 256), spec=CHANNEL)
    variants["list-most"] = Variant("list", BF16, (kept_plan.MOST_CHANNELS, 8), spec=CHANNEL)
    return variants


def launch(variant: Variant, examples: int, samples: int, p: float) -> None:
    (in_channels, out_channels), x_dtype = variant.channels, variant.x_dtype or variant.dtype
    geometry = ConvGeometry((variant.stride,) * 2, (variant.taps // 2,) * 2)
    x = torch.empty(examples, in_channels, variant.size, variant.size, dtype=x_dtype)
    weight = torch.empty(out_channels, in_channels, variant.taps, variant.taps, dtype=variant.dtype)
    y = torch.empty(samples * examples, *geometry.output_shape(x.shape, weight.shape)[1:], dtype=x_dtype)
    packs, vector = variant.job in PACKING, torch.empty(max(variant.channels))
    job = {"input": INPUT_GRADIENT, "weight": WEIGHT_GRADIENT}.get(variant.job, OUTPUT)
    if job != OUTPUT or variant.spec is None:  # one sample, and no fan-out
        examples, samples, x = examples * samples, 1, x.repeat(samples, 1, 1, 1)
    mask = variant.spec and Mask.of(variant.spec, p, x.shape, samples, shared=packs)
    scales = None if mask is None or mask.eps is None else torch.empty(samples, dtype=torch.float64)
    parts, operands = (Prologue(mask=mask), Epilogue()), Operands(torch.empty(3, dtype=torch.int64), mask_scales=scales)
    if not variant.bare:
        row_mask, residual = Mask.of(MaskSpec.layer("row"), p, (examples, 1), samples, shared=packs), y[:examples]
        epilogue = Epilogue(True, True, row_mask, TensorType.of(residual), variant.activation)
        parts = Prologue(Norm.BATCH, variant.activation, mask), epilogue
        operands = operands._replace(in_scale=vector, in_shift=vector, scale=vector, shift=vector, residual=residual)
    conv = Conv(TensorType.of(x), TensorType.of(weight), geometry, *parts, job=job, skips_channels=packs)
    launchers.JOBS[job](conv)(x, weight, y, operands)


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

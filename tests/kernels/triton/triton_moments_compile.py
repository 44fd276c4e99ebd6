"""Like triton_compile.py, for the fused reduction: `python triton_moments_compile.py 80 90`."""

import json
import sys
from unittest import mock

import torch
import triton
from triton.runtime.jit import JITFunction
from triton_compile import Driver, inspect

from structdrop_fast.mc._reduce import moments as _moments

# The link, (rows, classes, cells), the dtype, and whether the classes come last in memory.
VARIANTS = {
    "imagenet": ("softmax", (256, 1000, 1), torch.bfloat16, False),
    "vocabulary": ("softmax", (16, 50257, 1), torch.float32, False),
    "segmentation": ("softmax", (16, 21, 512 * 512), torch.float16, True),
    "multilabel": ("sigmoid", (16, 3, 256 * 256), torch.bfloat16, True),
    "regression": ("identity", (16, 2, 1 << 31), torch.float64, False),
}


def compiled(link, shape, dtype, channels_last, count, samples):
    kernels, run = [], JITFunction.run
    logits = torch.empty(samples, *shape, dtype=dtype, device="meta")
    logits = logits.mT.contiguous().mT if channels_last else logits

    def compile_only(self, *args, warmup, **options):
        kernels.append(run(self, *args, warmup=True, **options))

    with mock.patch.object(JITFunction, "run", compile_only):
        _moments.add_fused(_moments.Sums.zeros(shape, link, logits.device), count, logits, link)
    (kernel,) = kernels
    return kernel


def report(variant):
    first, *others = (compiled(*variant, count, samples) for count, samples in [(0, 7), (1, 16), (17, 1)])
    return inspect(first) | {"reused": all(other is first for other in others)}


if __name__ == "__main__":
    reports = {}
    for capability in sys.argv[1:]:
        triton.runtime.driver.set_active(Driver(int(capability)))
        reports[capability] = {name: report(variant) for name, variant in VARIANTS.items()}
    print(json.dumps(reports))

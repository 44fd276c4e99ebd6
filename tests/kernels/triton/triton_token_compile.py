"""Like triton_plan_compile.py, for the attention and token kernels. `--sweep` adds variants for every capability."""

import json
import sys

import torch
import triton
from fake_gpu import GPU, on_gpu, pretending
from triton_compile import TRITON, Driver, inspect
from triton_plan_compile import report

from structdrop_fast._ir.cores import Attention, Heads
from structdrop_fast._ir.ops import FusedOp, Input, Pipeline
from structdrop_fast._ir.steps import Activate, Add, Drop, Multiply, Normalise, Operand, Store
from structdrop_fast._kernels.target import Context
from structdrop_fast._kernels.workspace import Workspace
from structdrop_fast._keys import Mask, MaskSpec

BF16, FP32, TOKENS = torch.bfloat16, torch.float32, 197


def attention(dtype, width=64, kind="attention", bias=False, causal=False):
    heads = Heads(TOKENS * 6 * width, 0, 6, width, 6 * width, width, True)
    shape = (8, TOKENS, TOKENS, 6) if kind == "attention" else (8, 6, TOKENS, TOKENS)
    padding = Heads(TOKENS * TOKENS, 0, 6, 0, TOKENS, TOKENS) if bias else None
    core = Attention(*[heads] * 3, TOKENS, 0.1, padding, False, causal, True, Mask.of(MaskSpec(kind), 0.1, shape, 30))
    return FusedOp((Input(6 * width, dtype),), (TOKENS,), 8, GPU, (), core, (Store(dtype),), 30)


def tokens(dtype, channels, norm=True):
    drop, vector = Drop(Mask.of(MaskSpec("element"), 0.1, (8, TOKENS, channels), 30), True), Operand(dtype)
    summed = drop, Add(Operand(dtype, True, True, True)), Store(dtype)
    steps = (*summed, Normalise(None, 1e-5), Multiply(vector), Add(vector)) if norm else (Activate("gelu"), drop)
    return FusedOp((Input(channels, dtype),), (TOKENS,), 8, GPU, (), None, (*steps, Store(dtype)), 30)


VARIANTS = {  # after the first two, only for sm_90 unless in a sweep
    "attention": attention(BF16),
    "token-norm": tokens(BF16, 384),
    "attention-float32": attention(FP32),
}
SWEEP = {
    "attention-elements-causal-bias": attention(BF16, kind="element", bias=True, causal=True),
    "token-gelu": tokens(FP32, 1536, norm=False),
    "attention-float32-bias": attention(FP32, bias=True),
    "attention-tf32": attention(FP32),
    "attention-128-bias": attention(BF16, 128, bias=True),
    "attention-float32-128": attention(FP32, 128),
    "token-norm-768": tokens(FP32, 768),
    "token-norm-4096": tokens(BF16, 4096),
}

if __name__ == "__main__":
    for capability in map(int, filter(str.isdigit, sys.argv[1:])):
        triton.runtime.driver.set_active(Driver(capability))
        variants = VARIANTS | SWEEP if "--sweep" in sys.argv else VARIANTS
        for name, op in list(variants.items())[: None if capability == 90 or "--sweep" in sys.argv else 2]:
            torch.backends.cuda.matmul.allow_tf32 = "tf32" in name
            with pretending(capability // 10) as log:
                context = Context(Workspace(), torch.zeros(3, dtype=torch.int64, device=GPU))
                TRITON.bind(TRITON.plan(pipeline := Pipeline.of(op)))(list(map(on_gpu, pipeline.inputs)), context)
            kernel = log.taken()[-1].compile()
            found = report(kernel) | {"words": inspect(kernel)["words_per_thread"]}
            found["pipelined"] = "async_copy_global_to_local" in kernel.asm["ttgir"]
            print(json.dumps({"capability": str(capability), "variant": name, **found}), flush=True)

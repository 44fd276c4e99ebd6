"""What the Triton and the CUDA backend have in common.

A mask or a norm that a convolution applies as it loads is computed again for each tap and each tile of outputs. So all
the steps between two convolutions go to the first one's epilogue, and the second reads plain memory.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Protocol

import torch
from torch import Tensor

from ..._ir.cores import Attention, Conv, MatMul, WeightGradient
from ..._ir.formats import EXACT
from ..._ir.ops import FusedOp, Pipeline
from ..._ir.steps import Drop, Normalise, Store
from ..._keys import Mask
from .. import self_check, unfused
from ..fallback import with_fallback
from ..target import USUAL_SAMPLES, Context, Kernel, Placement, Schedule, Target, capturing
from . import costs, hardware
from .binder import Binder, Statistics
from .instructions import MOST_STEPS, Code, CodeKernel, Op, by_token, norm_of, transposed_masks
from .triton.conv import kept_plan, masked_plan, plain_plan
from .triton.mask.plan import draws_while_applying

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_NORMALISED, _WIDEST_HEAD = 4096, 128  # a token's channels, and a head's vectors, are held in registers


class Gpu(Target, Protocol):
    autotunes: bool = True

    def bind_code(self, op: FusedOp, code: Code, drawn: Mask | None) -> CodeKernel:
        """The kernel of an op without a core. It draws the mask `drawn` itself."""

    def lacks_triton(self, device: torch.device) -> str | None:
        return None

    def rejects(self, op: FusedOp) -> str | None:
        """The kernels that only transformers need have their self-checks when the first op asks for one."""
        kernel = "attention" if isinstance(op.core, Attention) else "token" if by_token(op) else None
        if (reason := _unsupported(op) or self.lacks_triton(op.device)) or not kernel or op.device.type != "cuda":
            return reason
        if capturing(op.device):
            return f"a graph capture forbids the self-check of the {kernel} kernel"
        return self_check.failure(self, op.device, kernel=kernel)

    def costs(self, op: FusedOp) -> Mapping[str, float]:
        """A convolution that skips dropped channels stays exact: in bfloat16 it would multiply them all."""
        found = costs.by_format(op)
        return {EXACT: found[EXACT]} if op.prologue and kept_plan.pays(op) else found

    def placement(self, op: FusedOp, as_prologue: FusedOp | None) -> Placement:
        if as_prologue is None or self.rejects(as_prologue) or self.lacks_convolution(as_prologue):
            return Placement.EPILOGUE
        if as_prologue.masks[0].shared and kept_plan.pays(as_prologue.resized(USUAL_SAMPLES, op.examples)):
            return Placement.PROLOGUE
        assert isinstance(as_prologue.core, Conv)
        reads_once = as_prologue.core.window.taps == (1, 1) or not op.inputs[0].sampled
        return Placement.EPILOGUE | Placement.PROLOGUE if reads_once else Placement.EPILOGUE

    def lacks_convolution(self, op: FusedOp) -> str | None:
        op = _rounded(op)
        depthwise = masked_plan.conv_of(op).depthwise
        if op.dtype.itemsize == 2 and not depthwise and hardware.of(op.device).major < 8:
            return "ours has no tensor cores before sm_80"
        if (norm_of(op) and op.prologue) or (by_token(op) and (op.prologue or not depthwise)):
            return f"the {'norm' if norm_of(op) else 'mask'} after it needs all its result"
        return (masked_plan if op.prologue or masked_plan.is_input_gradient(op) else plain_plan).unsupported(op)

    def is_slower(self, pipeline: Pipeline) -> str | None:
        (op,), (x, *_) = pipeline.ops, pipeline.inputs
        if x.strides[-1] == 1 or masked_plan.conv_of(op).weight.channels_last:
            return None
        return "the fused one would transpose its input and its output"

    def plan(self, pipeline: Pipeline) -> Schedule:
        """Its details say whether it skips dropped channels."""
        (op,) = pipeline.ops
        if isinstance(op.core, MatMul):  # the backends are rivals only where they would run different kernels
            name = self.name if unfused.split(op).after and not by_token(op) else "triton"
            return unfused.plan(self, pipeline, "cuBLAS is as fast")._replace(target=name)
        if isinstance(op.core, Attention):
            return Schedule("triton", pipeline, ("triton attention kernel",))
        if op.core is None:
            name, kernel = ("triton", "token") if by_token(op) else (self.name, "pointwise")
            return Schedule(name, pipeline, (f"{name} {kernel} kernel",))
        channels, rows = kept_plan.pays(_rounded(op)), masked_plan.skipped_rows(op) is not None
        skips = ", skips dropped rows" * rows + ", skips dropped channels" * channels
        return Schedule(self.name, pipeline, (f"fused convolution{unfused.format_note(op)}{skips}",), channels)

    def bind(self, schedule: Schedule) -> Kernel:
        from .triton.attention import launch as attention
        from .triton.conv import masked, plain

        (op,) = schedule.pipeline.ops
        if op.core is None:
            return self._bind_pointwise(op)
        if isinstance(op.core, Attention):
            return attention.prepare(op)
        if op.compute != EXACT:
            operands = unfused.bind_operands(self, op, unfused.split(op))
            inner = self.bind(self.plan(Pipeline.of(_rounded(op))))
            return lambda tensors, context: inner(operands(tensors, context), context)
        if isinstance(op.core, WeightGradient) or masked_plan.is_input_gradient(op):
            return masked.weight_gradient(op) if op.prologue else masked.input_gradient(op)
        first, norm = op.weight_at + 1, norm_of(op)
        if by_token(op):  # whose tiles are not the convolution's
            product = self.bind(self.plan(Pipeline.of(replace(op, epilogue=(Store(op.dtype),)))))
            after = self._bind_pointwise(op.tail())
            return lambda tensors, context: after([*product(tensors[:first], context), *tensors[first:]], context)
        bind = Binder(op.tail())
        # Before a norm, the convolution stores its product and sums. The pointwise kernel then runs all the steps.
        code = (replace(bind.code[0], op=int(Op.STORE)), *bind.norm_code[1:]) if norm else bind.code[1:]
        launch = masked.output(op, code, bool(schedule.details)) if op.prologue else plain.output(op, code)
        rest = self._bind_pointwise(op.tail()) if norm else None

        def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
            convolve = partial(launch, [context.workspace.contiguous(tensors[0]), *tensors[1:first]])
            if rest is not None:
                y = torch.empty(op.result_shape, dtype=op.dtype, device=op.device)
                return rest([y, *tensors[first:]], context, convolve)
            arguments, results = bind(None, tensors[first:], context)
            convolve(tuple(arguments[1:]), context)
            return results

        return kernel

    def _bind_pointwise(self, op: FusedOp) -> Callable[..., list[Tensor]]:
        if by_token(op):
            from .triton.pointwise import tokens

            return tokens.prepare(op)
        # The sums for a norm read stored words, so the kernel can draw only a mask that comes after it.
        norm = next((at for at, step in enumerate(op.epilogue) if isinstance(step, Normalise)), 0)
        masks = [step.mask for step in op.epilogue[norm:] if isinstance(step, Drop)]
        drawn = next((mask for mask in masks if not mask.covers_map and draws_while_applying(mask)), None)
        bind = Binder(op, drawn)
        launch = self.bind_code(op, bind.code, drawn)

        def kernel(tensors: Sequence[Tensor], context: Context, statistics: Statistics | None = None) -> list[Tensor]:
            arguments, results = bind(tensors[0], tensors[1:], context, statistics)
            launch(arguments, drawn and context.state)
            return results

        return kernel

    def bind_words(self, masks: Sequence[Mask], device: torch.device) -> Callable[[Tensor], Mapping[Mask, Tensor]]:
        """Channel and layer masks have few words, so one launch draws them all."""
        wanted = [mask for mask in dict.fromkeys(masks) if mask.covers_map and not mask.pitch]
        if not wanted or capturing(device):  # which could not copy their table to the device
            return lambda state: {}
        from .triton.mask.words import prepare_maps

        return with_fallback(prepare_maps(wanted, device), lambda: lambda state: {})

    def fold_norms(self) -> Callable[..., tuple[Tensor, ...]] | None:
        from .triton.pointwise.norms import fold

        return fold

    def pack_weights(self) -> Callable[..., tuple[Tensor, ...]] | None:
        return _packer()


def _unsupported(op: FusedOp) -> str | None:
    if other := {*op.results, *[argument.dtype for argument in op.arguments]}.difference(DTYPES):
        return f"it is {other.pop()}"
    cores = Conv | WeightGradient | MatMul | Attention | None
    if op.span or not op.reads_plainly or not isinstance(op.core, cores):
        return "PyTorch's kernel is as fast"
    if op.compute != EXACT and not (op.compute == "bf16" and costs.can_round(op)):
        return f"it cannot multiply in {op.compute}"
    if isinstance(op.core, Attention):
        return _unsupported_attention(op, op.core)
    if isinstance(op.core, Conv) and (op.core.options(op.size) is None or op.core.weight.dtype != op.dtype):
        return "its padding is uneven, or its input and weight differ in dtype"
    if op.prologue and (isinstance(op.core, MatMul) or masked_plan.prologue_of(op) is None):
        return "the masked convolution is 2d, and takes a norm, ReLU or SiLU, and a mask"
    drops = [] if masked_plan.is_input_gradient(op) else [s for s in op.epilogue if isinstance(s, Drop)]
    if any(step.mask.centred or step.mask.eps is not None for step in drops):
        return "its mask is centred or counted"
    norms, masks, cells = (
        [s for s in op.epilogue if isinstance(s, Normalise)],
        transposed_masks(op),
        math.prod(op.out_size),
    )
    if len(op.epilogue) > MOST_STEPS or len(norms) > 1 or len(masks) > 1 or (masks and norms and norms[0].groups):
        return "it has too many steps"
    too_large = cells >= 1 << 31 or (norms and op.out_channels > _MOST_NORMALISED)
    fits = not too_large and not any(cells % mask.channels for mask in masks)
    return None if fits or not by_token(op) else "its tokens are too many or too wide"


def _unsupported_attention(op: FusedOp, core: Attention) -> str | None:
    if core.mask is None and core.safe:  # as `scaled_dot_product_attention` is; a written-out one stores its scores
        return "without dropout, PyTorch's flash attention is as fast"
    if op.prologue or op.epilogue != (Store(op.dtype),) or core.key_span:
        return "attention takes no steps and no span"
    if hardware.of(op.device).major < 8:
        return "ours has no tensor cores before sm_80"
    wide = max(core.keys.width, core.values.width) > _WIDEST_HEAD
    long = any(x and x.floats >= 1 << 30 for x in (core.queries, core.keys, core.values, core.bias))
    return "its heads are too wide or too long" if wide or long else None


def _rounded(op: FusedOp) -> FusedOp:
    """For a convolution in a narrow format, what is left to do after `unfused.bind_operands`."""
    if op.compute == EXACT:
        return op
    conv, sampled = masked_plan.conv_of(op), op.inputs[0].sampled or op.samples > 1
    inputs = (op.inputs[0]._replace(dtype=torch.bfloat16, sampled=sampled),)
    core = replace(conv, weight=conv.weight._replace(dtype=torch.bfloat16))
    return replace(op, inputs=inputs, prologue=(), core=core, compute=EXACT)


@cache
def _packer() -> Callable[..., tuple[Tensor, ...]]:
    from .triton.conv.plain import pack_weights

    def one_by_one(weights: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
        return tuple(weight.movedim(1, -1).contiguous().to(dtype).movedim(-1, 1) for weight in weights)

    return wraps(pack_weights)(with_fallback(pack_weights, lambda: one_by_one))

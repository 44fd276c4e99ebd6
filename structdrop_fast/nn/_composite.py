"""Layers that own a mask layer and obey its training flag.

They are not mask layers themselves: a wrapper that switches those to training would switch a branch's BatchNorm too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _ops
from .._keys.state import sampling_of
from ._masks import MaskLayer, StochasticDepth, fx_leaf, is_fx_leaf


class DropLayer(nn.Module):
    """A residual block whose branch is dropped with probability `p`: shortcut(x) + dropped branch(x).

    It obeys the training flag of its mask layer, `dropout`. Where "batch" skips the branch, the result is a copy of the
    shortcut's, and on a GPU the decision waits for the device.

    - The branch should not change its input in place, and should give the shortcut's shape and dtype.
    - A skipped branch keeps its BatchNorm statistics and draws no random numbers. Its parameters get no gradient, so
      optimisers leave them alone, and `torch.autograd.grad` needs `allow_unused=True`.
    - It does run under `torch.compile`, tracing, `torch.func`, a CUDA graph capture or `sampling`, if `dropout` has
      hooks, and under `torch.distributed`, where other ranks wait for its gradients.
    - "row" never skips in training, since that would change BatchNorm's batch statistics.

    Args:
        branch: the residual branch.
        p: the probability of dropping it. A kept branch is divided by 1 - p.
        shortcut: the module on the skip connection; None is the identity.
        mode: "row" decides for each example, "batch" once for the batch. In eager, single-process training,
            "batch" does not run a dropped branch.
        sample_at_test: False drops in training only, never in Monte Carlo samples.
    """

    def __init__(
        self,
        branch: nn.Module,
        p: float,
        *,
        shortcut: nn.Module | None = None,
        mode: str = "row",
        sample_at_test: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(branch, nn.Module):
            raise TypeError(f"branch must be an nn.Module, got {branch!r}")
        if not isinstance(shortcut, nn.Module | None):
            raise TypeError(f"shortcut must be an nn.Module or None, got {shortcut!r}")
        self.shortcut = shortcut
        self.branch = branch
        self.dropout = StochasticDepth(p, mode)
        self.sample_at_test = sample_at_test

    @property
    def p(self) -> float:
        return self.dropout.p

    @p.setter
    def p(self, value: float) -> None:
        self.dropout.p = value

    def forward(self, input: Tensor) -> Tensor:
        skip = input if self.shortcut is None else self.shortcut(input)
        if self._may_skip(skip) and (draw := self.dropout._draw(skip)) is not None:
            mask = (self.dropout._spec(), self.dropout._rate, draw)
            if _ops.drop(skip.new_ones(1), *mask).item() == 0:
                return _in_place_of(self.branch, skip)
            return skip + _ops.drop(self.branch(input), *mask)
        branch = self.branch(input)
        return skip + (self.dropout(branch) if self.training or self.sample_at_test else branch)

    def _may_skip(self, skip: Tensor) -> bool:
        """Whether a dropped branch need not run. A graph cannot branch, and other ranks would wait for its gradients.

        Under `sampling` it runs too, so that a layer which it shares with other branches keeps its call numbers.
        """
        layer = self.dropout
        if not (self.training and type(layer) is StochasticDepth and layer.mode == "batch" and _ops.is_eager(skip)):
            return False
        if layer._forward_hooks or layer._forward_pre_hooks:
            return False
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return False
        return sampling_of(layer) is None and not (skip.is_cuda and torch.cuda.is_current_stream_capturing())

    def extra_repr(self) -> str:
        return "" if self.sample_at_test else "sample_at_test=False"


class DropConv(nn.modules.conv._ConvNd):
    """Comes before one of torch's convolutions among a class's bases."""

    def __init__(self, *args: Any, dropout: MaskLayer | None = None, **kwargs: Any) -> None:
        if not isinstance(dropout, MaskLayer | None):
            raise TypeError(f"dropout must be a structdrop_fast mask layer or None, got {dropout!r}")
        super().__init__(*args, **kwargs)
        self.dropout = dropout

    def forward(self, input: Tensor) -> Tensor:
        if is_fx_leaf(self, input, DropConv.forward):
            return fx_leaf(self, input)
        draw = None if self.dropout is None else self.dropout._draw(input)
        dims, options = len(self.kernel_size), (self.stride, self.padding, self.dilation, self.groups)
        if self.dropout is None or draw is None:
            if self.training and self.padding_mode == "zeros" and _trains_on_cpu(input):
                return _ops.unmasked_conv(dims, input, self.weight, self.bias, options)
            return self._conv_forward(input, self.weight, self.bias)
        spec, rate = self.dropout._spec(), self.dropout._rate
        if self.padding_mode != "zeros":
            return self._conv_forward(_ops.drop(input, spec, rate, draw), self.weight, self.bias)
        return _ops.drop_conv(dims, input, self.weight, self.bias, options, spec, rate, draw)


class DropConv1d(DropConv, nn.Conv1d):
    """`DropConv2d` for `nn.Conv1d`."""


class DropConv2d(DropConv, nn.Conv2d):
    """An `nn.Conv2d` whose input passes through `dropout`, one of this package's mask layers.

    It has the arguments and the state dict of `nn.Conv2d`, and never overwrites its input.

    On the CPU, eager training uses the fused kernels even with `dropout=None`. For backward it keeps its input and the
    mask's key. It keeps a masked copy only under CPU autocast, or a `padding_mode` other than "zeros".
    """


class DropConv3d(DropConv, nn.Conv3d):
    """`DropConv2d` for `nn.Conv3d`."""


def _trains_on_cpu(x: Tensor) -> bool:
    return _ops.is_eager(x) and x.is_cpu and x.dtype == torch.float32


def _in_place_of(branch: nn.Module, skip: Tensor) -> Tensor:
    """A copy of `skip` on which backward can be called, if it could be with the branch."""
    trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in branch.parameters())
    return (skip.detach().requires_grad_() if trains and not skip.requires_grad else skip).clone()

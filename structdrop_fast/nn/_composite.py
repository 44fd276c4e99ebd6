"""Layers that own a mask layer and obey its training flag.

They are not mask layers themselves: a wrapper that switches those to training would switch a branch's BatchNorm too.
"""

from typing import Any

from torch import Tensor, nn

from .. import _ops
from ._masks import MaskLayer, StochasticDepth, fx_leaf, is_fx_leaf


class DropLayer(nn.Module):
    """A residual block whose branch is dropped with probability `p`: shortcut(x) + dropped branch(x).

    Args:
        branch: the residual branch.
        p: the probability of dropping it. A kept branch is divided by 1 - p.
        shortcut: the module on the skip connection; None is the identity.
        mode: "row" decides for each example, "batch" once for the batch.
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
        branch = self.branch(input)
        return skip + (self.dropout(branch) if self.training or self.sample_at_test else branch)

    def extra_repr(self) -> str:
        return "" if self.sample_at_test else "sample_at_test=False"


class DropConv2d(nn.Conv2d):
    """An `nn.Conv2d` whose input passes through `dropout`, one of this package's mask layers.

    It has the arguments and the state dict of `nn.Conv2d`, and never overwrites its input.
    """

    def __init__(self, *args: Any, dropout: MaskLayer | None = None, **kwargs: Any) -> None:
        if not isinstance(dropout, MaskLayer | None):
            raise TypeError(f"dropout must be a structdrop_fast mask layer or None, got {dropout!r}")
        super().__init__(*args, **kwargs)
        self.dropout = dropout

    def forward(self, input: Tensor) -> Tensor:
        if is_fx_leaf(self, input, DropConv2d.forward):
            return fx_leaf(self, input)
        draw = None if self.dropout is None else self.dropout._draw(input)
        if self.dropout is None or draw is None:
            return super().forward(input)
        spec, rate = self.dropout._spec(), self.dropout._rate
        if self.padding_mode != "zeros":
            return super().forward(_ops.drop(input, spec, rate, draw))
        options = (self.stride, self.padding, self.dilation, self.groups)
        return _ops.drop_conv2d(input, self.weight, self.bias, options, spec, rate, draw)

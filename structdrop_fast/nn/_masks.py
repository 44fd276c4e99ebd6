"""The mask layers."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.dropout import _DropoutNd

from .. import _ops
from .._keys import Draw, MaskSpec, check_probability
from .._keys.state import sampling_of


def is_fx_leaf(module: nn.Module, input: object, forward: object) -> bool:
    """Whether torch.fx is tracing this `forward`. The layer then stays one node, as torch's own do."""
    return isinstance(input, fx.Proxy) and type(module).forward is forward and module is not _tracer(input).root


def fx_leaf(module: nn.Module, input: Tensor) -> Tensor:
    """In and out go torch.fx's proxies of tensors."""
    tracer = _tracer(cast(fx.Proxy, input))
    return cast(Tensor, tracer.create_proxy("call_module", tracer.path_of_module(module), (input,), {}))


def _tracer(proxy: fx.Proxy) -> fx.Tracer:
    return cast(fx.Tracer, proxy.tracer)


def drop_nested(x: Tensor, drop: Callable[[Tensor], Tensor]) -> Tensor:
    """Give each example of a nested tensor the mask that `drop` gives it in a padded batch."""
    factors = torch.ones_like(x.detach())
    parts = factors.unbind()
    size = [max(sizes) for sizes in zip(*[part.shape for part in parts], strict=True)]
    for part, row in zip(parts, drop(parts[0].new_ones(len(parts), *size)), strict=True):
        part.copy_(row[tuple(map(slice, part.shape))])
    return x * factors


class MaskLayer(_DropoutNd):
    """Masks its input in training mode and under `sampling`; otherwise returns it.

    The base is `_DropoutNd`, by which torch-uncertainty finds layers to switch on. It is not `nn.Dropout`, which baal
    replaces with its own plain dropout.
    """

    _added: bool | None = None  # whether add_dropout attached it; None in a pickle of an earlier release
    _gain = 1.0  # the mask's rate is p times this
    _ramping = False  # a scheduler has yet to raise p
    _stalled = False  # and this is a copy, which that scheduler does not know

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(check_probability(p), inplace)
        self._added = False

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._rate = _ops.rate_tensor(self._mask_rate())  # loading may have moved it, or made it in inference mode
        self._stalled = self._ramping

    @property  # type: ignore[override]
    def p(self) -> float:
        return self._p

    @p.setter
    def p(self, value: float) -> None:
        # forward reads only _rate and _drops, so a compiled model follows a changing p without recompiling.
        self._p = check_probability(value)
        self._rate = _ops.rate_tensor(self._mask_rate())
        self._drops = self._mask_rate() > 0
        self._ramping = self._stalled = False

    def _mask_rate(self) -> float:
        return min(1.0, self._p * self._gain)

    def _spec(self) -> MaskSpec:
        raise NotImplementedError

    def _draw(self, x: Tensor) -> Draw | None:
        """The draw for this call, or None if the layer is off."""
        if not self._drops:
            return None
        sampling = sampling_of(self)
        if not (self.training if sampling is None else self._p):
            return None
        spec = self._spec()
        spec.check_input(x)
        return Draw.of(None, 0, x.device) if sampling is None else sampling.draw(self, spec, x)

    def forward(self, input: Tensor) -> Tensor:
        if is_fx_leaf(self, input, MaskLayer.forward):
            return fx_leaf(self, input)
        if isinstance(input, Tensor) and input.is_nested and self._spec().kind == "element":
            if sampling_of(self) is None:
                return nn.functional.dropout(input, self.p, self.training)
            return drop_nested(input, lambda ones: MaskLayer.forward(self, ones))
        draw = self._draw(input)
        return input if draw is None else _ops.drop(input, self._spec(), self._rate, draw, self.inplace)


class Dropout(MaskLayer):
    """Zeroes each element with probability `p`, and divides the rest by 1 - p.

    In all the mask layers, a dropped value is exactly 0, even if it was NaN. In eval mode and at p = 0 they return
    their input without looking at it. `p` can be set at any time, to a number or a 0-d tensor.

    Only this one takes nested tensors, and never in place. In training it is then torch's own; under `sampling` an
    example gets the mask that it has in a padded batch.
    """

    def _spec(self) -> MaskSpec:
        return MaskSpec("element")


class _DropChannel(MaskLayer):
    _dims: int

    def _spec(self) -> MaskSpec:
        return MaskSpec("channel", self._dims)


class DropChannel1d(_DropChannel):
    """`DropChannel2d` for (N, C, L) or (C, L)."""

    _dims = 1


class DropChannel2d(_DropChannel):
    """Zeroes each channel of (N, C, H, W) or (C, H, W) with probability `p`, and divides the rest by 1 - p."""

    _dims = 2


class DropChannel3d(_DropChannel):
    """`DropChannel2d` for (N, C, D, H, W) or (C, D, H, W)."""

    _dims = 3


class _DropBlock(MaskLayer):
    _dims: int

    def __init__(
        self,
        p: float,
        block_size: int,
        inplace: bool = False,
        eps: float = 1e-6,
        *,
        exact_rate: bool = False,
        normalize: str = "expected",
        couple_channels: bool = False,
    ) -> None:
        super().__init__(p, inplace)
        self.block_size = MaskSpec.block(self._dims, block_size, eps, exact_rate, normalize, couple_channels).block_size
        self.eps = eps
        self.exact_rate = exact_rate
        self.normalize = normalize
        self.couple_channels = couple_channels

    def _spec(self) -> MaskSpec:
        return MaskSpec.block(
            self._dims, self.block_size, self.eps, self.exact_rate, self.normalize, self.couple_channels
        )

    def extra_repr(self) -> str:
        defaults = {
            "inplace": False,
            "eps": 1e-6,
            "exact_rate": False,
            "normalize": "expected",
            "couple_channels": False,
        }
        changed = [f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]]
        return ", ".join([f"p={self.p}", f"block_size={self.block_size}", *changed])


class DropBlock1d(_DropBlock):
    """`DropBlock2d` for (N, C, L) or (C, L)."""

    _dims = 1


class DropBlock2d(_DropBlock):
    """Zeroes square blocks of (N, C, H, W) or (C, H, W), and scales up the rest.

    A block starts wherever it fits, as in torchvision. Without `exact_rate`, p = 0.5 drops about 0.40.

    Args:
        p: the nominal dropped fraction. Blocks overlap, so somewhat less is dropped.
        block_size: the side of a block, odd or even. It is clipped to the map on each axis.
        inplace: overwrite the input.
        eps: added to the count of kept cells under normalize="batch".
        exact_rate: place as many blocks as it takes to drop the fraction `p` on average.
        normalize: "expected" divides by the expected kept fraction. "batch" divides by the fraction kept in this
            batch, as torchvision does, which makes an image's result depend on its batch.
        couple_channels: drop the same blocks in every channel.
    """

    _dims = 2


class DropBlock3d(_DropBlock):
    """`DropBlock2d` for (N, C, D, H, W) or (C, D, H, W)."""

    _dims = 3


class DropFeatures(MaskLayer):
    """Channel dropout or, with a `block_size`, DropBlock for (N, *positions, features), as a linear layer takes it."""

    def __init__(self, p: float, block_size: int | None = None) -> None:
        super().__init__(p)
        self.block_size = block_size

    def _spec(self) -> MaskSpec:
        if self.block_size is None:
            return MaskSpec("channel")
        return MaskSpec.block(0, self.block_size, 1e-6, False, "expected", False)

    def forward(self, input: Tensor) -> Tensor:
        if is_fx_leaf(self, input, DropFeatures.forward):
            return fx_leaf(self, input)
        if not (self.training or sampling_of(self)):
            return input
        if input.dim() == 1:
            return super().forward(input[None])[0]
        return super().forward(input.movedim(-1, 1)).movedim(1, -1)

    def extra_repr(self) -> str:
        return f"p={self.p}, block_size={self.block_size}"


class StochasticDepth(MaskLayer):
    """Zeroes each row (mode "row") or the whole input ("batch") with probability `p`; divides the rest by 1 - p."""

    def __init__(self, p: float, mode: str = "row") -> None:
        super().__init__(p)
        MaskSpec.layer(mode)
        self.mode = mode

    def _spec(self) -> MaskSpec:
        return MaskSpec.layer(self.mode)

    def extra_repr(self) -> str:
        return f"p={self.p}, mode={self.mode!r}"


class DropSequence(StochasticDepth):
    """Layer dropout of whole sequences, laid out as torch's transformers have them: (N, L, E), (L, N, E) or (L, E)."""

    def __init__(self, p: float, batch_first: bool) -> None:
        super().__init__(p)
        self.batch_first = batch_first

    def forward(self, input: Tensor) -> Tensor:
        if is_fx_leaf(self, input, DropSequence.forward):
            return fx_leaf(self, input)
        if not (self.training or sampling_of(self)):
            return input
        if input.dim() == 2:
            return super().forward(input[None])[0]
        return super().forward(input) if self.batch_first else super().forward(input.transpose(0, 1)).transpose(0, 1)

    def extra_repr(self) -> str:
        return f"p={self.p}, batch_first={self.batch_first}"

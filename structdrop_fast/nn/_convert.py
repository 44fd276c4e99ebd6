"""Replaces other libraries' dropout layers with ours."""

from collections.abc import Callable
from typing import TypeVar, cast

from torch import nn

from .._keys import MaskSpec, check_choice
from .._warn import warn
from . import _masks
from ._attach import OUTPUT, attach, base_class, slots, upgrade
from ._checks import check_model
from ._masks import MaskLayer
from ._sites import Foreign, by_class, looks_stochastic, masking_of

Model = TypeVar("Model", bound=nn.Module)


class TorchDropout2d(_masks.DropChannel2d):
    """A converted `nn.Dropout2d`, which reads three axes as (N, C, L)."""

    _dims = 0


class _Timm(MaskLayer):
    """What a converted timm layer keeps: the option not to rescale, and the rate under the name that timm reads."""

    scale_by_keep = True

    @property
    def drop_prob(self) -> float:
        return self.p

    @drop_prob.setter
    def drop_prob(self, value: float) -> None:
        self.p = value


class TimmDropPath(_Timm, _masks.StochasticDepth):
    def _spec(self) -> MaskSpec:
        return super()._spec()._replace(rescale=self.scale_by_keep)


class TimmDropBlock2d(_Timm, _masks.DropBlock2d):
    """Blocks centred on any cell, and cut off at the map's edges."""

    @property
    def gamma_scale(self) -> float:
        return self._gain

    @gamma_scale.setter
    def gamma_scale(self, value: float) -> None:
        self._gain, self.p = value, self.p

    def _spec(self) -> MaskSpec:
        return super()._spec()._replace(centred=True, rescale=self.scale_by_keep)


_CHANNEL: dict[int, Callable[..., MaskLayer]] = {0: TorchDropout2d, 1: _masks.DropChannel1d, 3: _masks.DropChannel3d}


def convert(model: Model, *, normalize: str = "expected") -> Model:
    """Replace torch's, torchvision's and timm's dropout layers with ours, in place, and return the model.

    Rates, training flags, hooks, state-dict keys and the masks of `MonteCarlo` stay as they were. A warning names the
    layers that look stochastic but have no equal here.

    `MonteCarlo` and `sampling` sample the same layers without this, and also their subclasses that do not override
    `forward`, which are not converted:

    - `nn.Dropout`, `Dropout1d`, `Dropout2d` and `Dropout3d`. `Dropout2d` keeps torch's reading of three axes as (N, C,
      L).
    - torchvision's `StochasticDepth`, `DropBlock2d` and `DropBlock3d`. Where a block fits only some axes, ours is
      clipped on the others alone.
    - timm's `DropPath` and, from timm 1.0.23 and without noise, its `DropBlock2d`. That keeps timm's blocks, centred
      anywhere, and is never fused into a convolution. `p` is its `drop_prob`, and the rate is `p * gamma_scale`, at
      most 1.

    Args:
        model: any module. If it is itself a dropout layer, its replacement is returned.
        normalize: for DropBlock. "batch" keeps the other libraries' scale, which depends on the batch's own mask.
    """
    check_model(model)
    check_choice("normalize", normalize, ("expected", "batch"))
    for module in model.modules():
        upgrade(module)
    # Every replacement is made before the first is put in, so an error leaves the model whole.
    ours = {old: new for old in model.modules() if (new := _replacement(old, normalize)) is not None}
    for parent in list(model.modules()):
        parent._modules.update({name: ours[child] for name, child in parent._modules.items() if child in ours})
    if left := by_class((name, m) for name, m in model.named_modules() if _is_unconverted(m)):
        warn(f"convert left these layers as they are, since none of ours has their distribution: {left}")
    return ours.get(model, model)  # type: ignore[return-value]


def _is_unconverted(module: nn.Module) -> bool:
    rate = next((vars(module)[name] for name in ("p", "drop_prob", "drop_rate") if name in vars(module)), True)
    return looks_stochastic(module) and masking_of(module) is None and rate not in (0, None)


def _replacement(old: nn.Module, normalize: str) -> MaskLayer | None:
    masking = masking_of(old)
    # A subclass that adds state or methods would lose them. It samples without being converted.
    if masking is None or isinstance(old, MaskLayer) or "forward" not in vars(base_class(old)):
        return None
    (spec, p), theirs = masking, cast(Foreign, old)
    inplace, from_timm = getattr(old, "inplace", False), hasattr(old, "drop_prob")
    new: MaskLayer
    if spec.kind == "element":
        new = _masks.Dropout(p, inplace)
    elif spec.kind == "channel":
        new = _CHANNEL[spec.dims](p, inplace)
    elif spec.kind == "layer":
        new = TimmDropPath(p) if from_timm else _masks.StochasticDepth(p, theirs.mode)
    else:
        block = TimmDropBlock2d if from_timm else _masks.DropBlock2d if spec.dims == 2 else _masks.DropBlock3d
        new = block(p, spec.block_size, inplace, spec.eps, normalize=normalize, couple_channels=spec.couple_channels)
    if isinstance(new, TimmDropBlock2d):
        new.gamma_scale, new.p = theirs.gamma_scale, theirs.drop_prob
    if isinstance(new, _Timm):
        new.scale_by_keep = spec.rescale
    # Sharing the dicts keeps the handles of the hooks working.
    vars(new).update({name: value for name, value in vars(old).items() if "_hook" in name or name == "_own_rate"})
    new._modules.update(old._modules)
    for name, sample_at_test in slots(old).items():
        attach(new, old._modules[name], name == OUTPUT, sample_at_test)
    return new.train(old.training)

"""The ops as functions, on the fastest backend. `key=Key(...)` fixes the mask; without it torch's generator does."""

import torch as _torch

from . import _keys, _ops
from .reference import __all__, _functions  # noqa: F401


class _Kernels(_functions.Functions):
    def _drop(
        self, x: _torch.Tensor, spec: _keys.MaskSpec, p: float, key: _keys.Key | None, inplace: bool
    ) -> _torch.Tensor:
        return _ops.drop(x, spec, _ops.rate_tensor(p), _keys.Draw.of(key, spec.rows(x), x.device), inplace)

    def _drop_conv2d(
        self,
        x: _torch.Tensor,
        weight: _torch.Tensor,
        bias: _torch.Tensor | None,
        options: tuple,
        spec: _keys.MaskSpec,
        p: float,
        key: _keys.Key | None,
    ) -> _torch.Tensor:
        draw = _keys.Draw.of(key, spec.rows(x), x.device)
        return _ops.drop_conv2d(x, weight, bias, options, spec, _ops.rate_tensor(p), draw)


_kernels = _Kernels()
_by_dims = [_functions.SpatialFunctions(_kernels, dims) for dims in (1, 2, 3)]

dropout, stochastic_depth, drop_conv2d = _kernels.dropout, _kernels.stochastic_depth, _kernels.drop_conv2d
drop_channel1d, drop_channel2d, drop_channel3d = (functions.drop_channel for functions in _by_dims)
drop_block1d, drop_block2d, drop_block3d = (functions.drop_block for functions in _by_dims)

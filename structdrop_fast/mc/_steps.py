"""The steps of a plan. A fused step that meets odd operands computes its nodes one by one."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import _kernels
from .._kernels import Activation, Conv, Epilogue, Norm, Operands, TensorType, backends, geometry_of, prepare
from .._keys.spec import DTYPES
from ._capture import Site
from ._purify import name_of
from ._run import Run
from ._samples import Samples, one, rows

_CONV_DEFAULTS = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_NORM_DEFAULTS = {name: p.default for name, p in inspect.signature(F.batch_norm).parameters.items()}


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """The arguments of a conv2d or batch_norm node, by name."""
    defaults = _NORM_DEFAULTS if node.target is F.batch_norm else _CONV_DEFAULTS
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


class Prologue(NamedTuple):
    """mask(relu(batch_norm(source))), each part optional."""

    source: fx.Node
    norm: fx.Node | None = None
    relu: fx.Node | None = None
    mask: fx.Node | None = None

    @property
    def site(self) -> Site | None:
        return None if self.mask is None else self.mask.meta["site"]


class Tail(NamedTuple):
    """relu(row_mask(batch_norm(convolution)) + residual), each part optional."""

    norm: fx.Node | None = None
    row_mask: fx.Node | None = None
    add: fx.Node | None = None
    relu: fx.Node | None = None


class _Unfusable(Exception):
    pass


class Step:
    """Computes `nodes`, in order; only the last one's value is kept."""

    def __init__(self, nodes: Sequence[fx.Node | None]) -> None:
        self.nodes = [node for node in nodes if node is not None]
        self.result = self.nodes[-1]
        self.inputs = [source for node in self.nodes for source in node.all_input_nodes if source not in self.nodes]

    def compute(self, run: Run) -> Any:
        try:
            return self._fused(run)
        except _Unfusable:
            pass
        held = set(run.values)
        for node in self.nodes:
            run.values[node] = run.compute(node)
        value = run.values[self.result]
        for node in set(self.nodes) - held:
            del run.values[node]
        return value

    def _fused(self, run: Run) -> Any:
        return run.compute(self.result)

    def label(self) -> str:
        def word(node: fx.Node) -> str:
            if "site" in node.meta:
                return f"{node.meta['site'].spec.kind} mask (p={node.meta['site'].p:g})"
            return "module" if node.op == "call_module" else name_of(node)

        return " + ".join(map(word, self.nodes))

    @property
    def place(self) -> str:
        return str(self.result.meta["module"])


class MaskStep(Step):
    """A prologue that no convolution takes."""

    def __init__(self, prologue: Prologue) -> None:
        super().__init__(prologue[1:])
        self._prologue = prologue

    def _fused(self, run: Run) -> Any:
        x, site = run.get(self._prologue.source), self._prologue.site
        sample = _plain_tensor(one(x))
        if sample.dim() < 2 or (site is not None and site.spec.as_batch(sample).shape != sample.shape):
            raise _Unfusable
        result = run.drop(x, site, *_activation(run, self._prologue, sample))
        if run.notes is not None:
            run.notes[self] = f"{backends.choose(sample.device).NAME} mask kernel"
        return result


class ConvStep(Step):
    def __init__(self, prologue: Prologue, conv: fx.Node, tail: Tail) -> None:
        super().__init__([*prologue[1:], conv, *tail])
        self.prologue, self.conv, self.tail = prologue, conv, tail
        self.needed_rows: Site | None = None  # a later layer mask, which discards the other rows
        self._arguments = arguments_of(conv)
        before = tail.row_mask or tail.norm or conv
        self.residual: Any = None if tail.add is None else tail.add.args[tail.add.args[0] is before]
        if isinstance(self.residual, fx.Node) and self.residual in self.nodes:  # as in y = relu(x); conv(y) + y
            self.inputs.append(self.residual)

    @property
    def place(self) -> str:
        return str(self.conv.meta["module"])

    def _fused(self, run: Run) -> Any:
        source, site = run.get(self.prologue.source), self.prologue.site
        a = {name: run.get(value) for name, value in self._arguments.items() if name != "input"}
        x, weight = _plain_tensor(one(source)), _plain_tensor(a["weight"])
        geometry = geometry_of(x.shape, weight.shape, a["stride"], a["padding"], a["dilation"], a["groups"])
        if geometry is None or x.device != weight.device or (site is not None and site.spec.dims not in (0, 2)):
            raise _Unfusable
        sampled = isinstance(source, Samples) or site is not None
        mask = None if site is None else run.mask(site, tuple(x.shape), x.device)
        shape = geometry.output_shape(x.shape, weight.shape)
        epilogue, *vectors = self._epilogue(run, a["bias"], x, shape, sampled)
        activation, norm = _activation(run, self.prologue, x)
        prologue = _kernels.Prologue(Norm(bool(norm)), activation, mask)
        needed = run.mask(self.needed_rows, shape, x.device) if sampled and self.needed_rows else None
        x = rows(source)
        launch = prepare(Conv(TensorType.of(x), TensorType.of(weight), geometry, prologue, epilogue, needed))
        if run.notes is not None:
            run.notes[self] = launch.note
        state = run.state_on(x.device) if mask or needed or epilogue.row_mask else None
        y = launch(x, weight, Operands(state, *(norm or (None, None)), *vectors), run.workspace)
        return Samples.of_rows(y, run.count) if sampled else y

    def _epilogue(self, run: Run, bias: Any, x: Tensor, shape: tuple[int, ...], sampled: bool) -> tuple:
        norm, row_mask, _, relu = self.tail
        scale, shift = (None, None) if norm is None else _fold(run, norm, shape[1], x)
        if bias is not None:
            bias = _vector(bias, shape[1], x)
            shift = bias if scale is None or shift is None else torch.addcmul(shift, bias, scale)
        residual = None if self.residual is None else run.get(self.residual)
        if not sampled and (row_mask is not None or isinstance(residual, Samples)):
            raise _Unfusable
        if residual is not None:
            other = _plain_tensor(one(residual))
            typed = other.dtype == x.dtype or torch.is_autocast_enabled(x.device.type)
            if other.shape != shape or other.device != x.device or not typed:
                raise _Unfusable
            residual = rows(residual)
        dropped = None if row_mask is None else run.mask(row_mask.meta["site"], shape, x.device)
        added = None if residual is None else TensorType.of(residual)
        parts = Epilogue(scale is not None, shift is not None, dropped, added, Activation(relu is not None))
        return parts, scale, shift, residual


def _plain_tensor(value: Any) -> Tensor:
    plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested
    if not (plain and value.dtype in DTYPES and value.numel()):
        raise _Unfusable
    return value


def _vector(value: Any, channels: int, x: Tensor) -> Tensor:
    """A bias or a statistic, in the dtype that kernels compute `x` in."""
    if _plain_tensor(value).shape != (channels,) or value.device != x.device:
        raise _Unfusable
    return value.to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def _activation(run: Run, prologue: Prologue, x: Tensor) -> tuple[Activation, tuple]:
    norm = () if prologue.norm is None else _fold(run, prologue.norm, x.shape[1], x)
    return Activation(prologue.relu is not None), norm


def _fold(run: Run, norm: fx.Node, channels: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """(x - mean) / sqrt(variance + eps) * weight + bias as x * scale + shift."""
    if not run.folded and x.is_cpu:
        # All at once: after a convolution has swept the cache, these small operations take several times as long.
        for other in norm.graph.find_nodes(op="call_function", target=F.batch_norm):
            with contextlib.suppress(_Unfusable, KeyError):
                variance = _plain_tensor(run.get(arguments_of(other)["running_var"]))
                run.folded[other] = _folded(run, other, variance.numel(), x)
    scale = run.folded[norm][0] if norm in run.folded else None
    wanted = (channels, torch.promote_types(x.dtype, torch.float32), x.device)
    if scale is None or (len(scale), scale.dtype, scale.device) != wanted:
        run.folded[norm] = _folded(run, norm, channels, x)
    return run.folded[norm]


def _folded(run: Run, norm: fx.Node, channels: int, x: Tensor) -> tuple[Tensor, Tensor]:
    a = {name: run.get(value) for name, value in arguments_of(norm).items() if name != "input"}
    scale = (_vector(a["running_var"], channels, x) + a["eps"]).rsqrt_()
    if a["weight"] is not None:
        scale *= _vector(a["weight"], channels, x)
    shift = (_vector(a["running_mean"], channels, x) * scale).neg_()
    if a["bias"] is not None:
        shift += _vector(a["bias"], channels, x)
    return scale, shift

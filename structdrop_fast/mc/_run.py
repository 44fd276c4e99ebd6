"""The state of one run of a plan, and how a single graph node is computed in it."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._kernels import Activation, Drop, Norm, Prologue, TensorType, prepare
from .._kernels.workspace import Workspace
from .._keys import Draw, Key, Mask
from .._keys.key import check_examples
from . import _pooled, _samples
from ._capture import Site, Unplannable, mask
from ._purify import reads_metadata
from ._samples import Samples

_CONSTANTS = frozenset([type(None), bool, int, float])
ROWS_ARE_NOT_EXAMPLES = "a mask's rows are not the examples"


class Run:
    """The values computed so far. It starts with the shared ones; `for_samples` branches off a chunk."""

    def __init__(self, root: nn.Module, key: Key, workspace: Workspace, notes: dict[Any, str] | None = None) -> None:
        self.root = root
        self.key = key
        self.workspace = workspace
        self.notes = notes  # if set, steps say here how they ran
        self.values: dict[fx.Node, Any] = {}
        self.folded: dict[fx.Node, tuple[Tensor, Tensor]] = {}  # each BatchNorm's scale and shift
        self.first, self.count = 0, 1
        self.masked_rows: set[int] = set()
        self.offsets: Tensor | None = None  # if set, the run has only these rows of the batch
        self.state: Tensor | None = None  # if set, it stands for the key and the first sample, and may be rewritten
        self._states: dict[torch.device, Tensor] = {}

    def for_samples(self, first: int, count: int) -> "Run":
        chunk = copy.copy(self)
        chunk.values, chunk._states, chunk.first, chunk.count = dict(self.values), {}, first, count
        if self.state is not None:  # a graph must not read what only another chunk's graph computes
            chunk._states, chunk.folded = {self.state.device: self.state}, dict(self.folded)
        return chunk

    def for_rows(self, values: dict[fx.Node, Any], offsets: Tensor | None) -> "Run":
        """A start with other shared values, which hold the rows `offsets` of the batch, or all if None."""
        start = copy.copy(self)
        start.values, start.offsets, start.masked_rows = values, offsets, set()
        return start

    def get(self, argument: Any) -> Any:
        """`argument` with values in place of its nodes."""
        if isinstance(argument, fx.Node):
            return self.values[argument]
        return argument if type(argument) in _CONSTANTS else fx.map_arg(argument, self.values.__getitem__)

    def mask(self, site: Site, shape: tuple[int, ...], device: torch.device) -> Mask:
        """The mask of this chunk's samples, each of `shape`."""
        check_examples(self.key.first_example, shape[0])
        if self.offsets is not None and shape[0] != len(self.offsets):
            raise Unplannable(ROWS_ARE_NOT_EXAMPLES)
        self.masked_rows.add(shape[0])
        draw = Draw.at(self.state_on(device), site.word, self.key)
        return Mask.of(site.spec, site.p, shape, self.count, *draw[1:])

    def state_on(self, device: torch.device) -> Tensor:
        if device not in self._states:
            key = Key(self.key.seed, sample=self.first, first_example=self.key.first_example)
            state = Draw.of(key, 0, device).state
            self._states[device] = state if self.offsets is None else torch.cat([state, self.offsets.to(device)])
        return self._states[device]

    def compute(self, node: fx.Node) -> Any:
        """The value of one node, with nothing fused."""
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self.root)
        args, kwargs = self.get(node.args), self.get(node.kwargs)
        if node.target is mask:
            return self.drop(args[0], node.meta["site"])
        if node.op == "call_module":
            function: Any = self.root.get_submodule(str(node.target))
        elif node.op == "call_method":
            function = _Method(str(node.target))
        else:
            function = node.target
        if reads_metadata(node):
            return function(_samples.one(args[0]), *args[1:], **kwargs)
        pooled = _pooled.call(function, args, kwargs, self.workspace)
        return pooled or _samples.call(function, args, kwargs)

    def drop(
        self, x: Tensor | Samples, site: Site | None, activation: Activation = Activation.NONE, norm: tuple = ()
    ) -> Tensor | Samples:
        """One kernel for the activation, the mask and, if `x` is shared, its fan-out to the samples."""
        sample = _samples.one(x)
        if site is not None:
            site.spec.check_input(sample)
        if not sample.numel():
            return x
        shape = tuple((sample if site is None else site.spec.as_batch(sample)).shape)
        drawn = None if site is None else self.mask(site, shape, sample.device)
        rows = (x.stack if isinstance(x, Samples) else x).reshape(-1, *shape[1:])
        channels_last = not rows.is_contiguous() and rows.stride(1) == 1
        out = self.workspace.empty((len(rows) if drawn is None else drawn.rows, *shape[1:]), rows, channels_last)
        launch = prepare(Drop(TensorType.of(rows), Prologue(Norm(bool(norm)), activation, drawn)))
        launch(rows, out, self.state_on(rows.device) if drawn else None, *norm)
        return Samples(out.view(self.count, *sample.shape)) if drawn or isinstance(x, Samples) else out


class _Method:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, receiver: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, self._name)(*args, **kwargs)

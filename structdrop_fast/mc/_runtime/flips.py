"""augment="flips": each sample sees the input mirrored along some axes, and its output is mirrored back."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from ... import _tree
from ..._keys import Key
from ..._keys.key import SEEDS
from ..._tree import Inputs, Tree
from .._reduce.moments import JOINT
from .._reduce.tasks import Head, Heads
from .settings import Settings
from .stopping import Stopping

Augment = str | Sequence[int] | None
_STEP = 0x9E3779B97F4A7C15  # between the seeds of two samples; far from any other seed that a user would try


def check_augment(augment: object) -> None:
    axes = augment if isinstance(augment, (tuple, list)) else []
    if not (augment in (None, "flips") or (axes and all(isinstance(axis, numbers.Integral) for axis in axes))):
        raise ValueError(f"augment must be None, 'flips', or the axes to flip, such as (-1,); got {augment!r}")


def flipped(
    run: Callable[[Inputs, Key, Settings], Iterator[Tree]],
    heads: Callable[[Tree], Heads],
    augment: Augment,
    inputs: Inputs,
    key: Key,
    settings: Settings,
    stopping: Stopping | None = None,
) -> Iterator[Tree]:
    """The chunks of `run`. The flips take turns, and a round's samples of one flip run together, with a seed of theirs.

    With 10 samples in 2d, the four flips get 3, 3, 2 and 2. The first three are those of `augment=None`.
    """
    tensors = _tree.leaves(inputs, Tensor)
    if (image := next((x for x in tensors if x.is_floating_point() and x.dim() > 2), None)) is None:
        raise ValueError(f"augment={augment!r} needs an input of shape (batch, channels, *space)")
    rank, space = image.dim(), image.shape[2:]
    given = range(2, rank) if isinstance(augment, str) else augment or ()
    if not all(-rank <= axis < rank and axis % rank > 1 for axis in given):
        raise ValueError(f"augment={augment!r} must name spatial axes of the input, of shape {tuple(image.shape)}")
    axes, done = sorted({axis % rank - rank for axis in given}), 0  # counted from the end, and so for maps of any rank
    flips = 2 ** len(axes)
    for part in settings.rounds:
        for number in range(flips):
            count = len(part[(number - part.start) % flips :: flips])
            if not count or (stopping is not None and stopping.finished):
                continue
            flip = [axis for bit, axis in enumerate(reversed(axes)) if number >> bit & 1]
            mirrored = [x.flip(flip) if flip and _is_map(x, rank, space) else x for x in tensors]
            own = dataclasses.replace(key, seed=(key.seed + done * _STEP) % SEEDS, samples=key.samples and count)
            options = dataclasses.replace(settings, samples=count, tolerance=None, flips=flips, total=settings.samples)
            for chunk in run(_tree.replace(inputs, Tensor, mirrored), own, options):
                outputs = zip(_tree.leaves(chunk, Tensor), heads(chunk), strict=True)
                yield _tree.replace(chunk, Tensor, [_undone(y, head, flip, space) for y, head in outputs])
            done += count


def _is_map(x: Tensor, rank: int, space: Sequence[int]) -> bool:
    return x.dim() == rank or (x.dim() == rank - 1 > 2 and x.shape[1:] == space)


def _undone(chunk: Tensor, head: Head | None, flip: list[int], space: Sequence[int]) -> Tensor:
    """An output of (batch, classes) stays as it is."""
    shape, class_axis = chunk.shape[1:], head.class_axis if head else 1
    if len(shape) == len(space) + 2:
        places = [axis for axis in range(1, len(shape)) if axis != class_axis % len(shape)]
        return chunk.flip([places[axis] + 1 for axis in flip]) if flip else chunk
    if shape[1:] == space and not (head and head.link in JOINT):
        return chunk.flip(flip)
    if head and len(shape) > 2 and max(shape[2:]) > 1:
        raise ValueError(
            f"augment cannot undo a flip of {head.path}: its shape {tuple(shape)} is neither (batch, classes) nor a "
            f"map of {tuple(space)}; task= can leave it out"
        )
    return chunk

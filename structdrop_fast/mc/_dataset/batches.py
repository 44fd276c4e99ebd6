"""A loader as a numbered stream of batches, and the model's inputs in each."""

import inspect
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.utils import data

from ... import _tree
from ..._tree import Inputs, Tree
from .loaders import in_data_order, with_indices
from .ranks import Ranks, checksum

Selector = int | str | Callable[[Tree], object] | None

_INPUT_KEYS = ("image", "images", "img", "input", "inputs", "pixel_values", "x")
_OTHER_KEYS = ("label", "labels", "target", "targets", "y", "id", "idx", "index")
_MASK, _ = _MASKS = "attention_mask", "src_key_padding_mask"


class Batch(NamedTuple):
    rows: int
    checksum: int  # the same on ranks that see the same data
    content: object = None
    inputs: Inputs | None = None  # None when it is another rank's turn


class InputFinder:
    """Finds the model's inputs in a batch, by `predict`'s option `inputs` or else by the signature of `forward`."""

    def __init__(self, model: nn.Module, selector: Selector) -> None:
        if isinstance(selector, bool) or not (isinstance(selector, int | str | None) or callable(selector)):
            raise TypeError(f"inputs must be an index, a key or a function of the batch, got {selector!r}")
        parameters = inspect.signature(model.forward).parameters.values()
        self._named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._required = [p for p in self._named if p.default is p.empty]
        self._selector, self._kinds = selector, {p.kind for p in parameters}
        self._has_mask: bool | None = None  # whether the first tuple held a padding mask
        self.latest: Inputs = (), {}

    def __call__(self, batch: Tree) -> Inputs:
        if (selector := self._selector) is None:
            found = self._in_dict(batch) if isinstance(batch, Mapping) else self._in_tuple(batch)
        elif callable(selector):
            part = selector(batch)
            found = ((), dict(part)) if isinstance(part, Mapping) else (part if type(part) is tuple else (part,), {})
        elif isinstance(batch, (Tensor, numpy.ndarray)):
            raise ValueError(f"inputs={selector!r} names a part of the batch, but the batch is one tensor")
        else:
            try:
                found = (batch[selector],), {}
            except (LookupError, TypeError):
                raise ValueError(f"inputs={selector!r} is not in the batch, which is {describe(batch)}") from None
        self.latest = _tree.tree_map(lambda x: torch.tensor(x) if isinstance(x, numpy.ndarray) else x, found)
        return self.latest

    def unpadded(self, batch: object, inputs: Inputs | None = None) -> Tensor | None:
        """If a batch, by default the latest, has a padding mask: booleans (examples, length), False at padding."""
        args, kwargs = inputs = inputs or self.latest
        by_place = dict(zip([p.name for p in self._named], args, strict=False))
        given = {
            k: x for part in (batch, *args, by_place, kwargs) if isinstance(part, Mapping) for k, x in part.items()
        }
        names = (f"decoder_{_MASK}",) if "decoder_input_ids" in given else _MASKS
        for name in names:
            if isinstance(x := given.get(name), (Tensor, numpy.ndarray)) and x.shape[:-1] == (_rows(inputs),):
                mask = torch.as_tensor(x)  # torch's masks, and those added to logits, are 0 at the real positions
                mask = mask if torch.compiler.is_exporting() else mask.cpu()
                return (mask > 0) | ((mask == 0) & ~(mask > 0).any()) if name.endswith(_MASK) else mask == 0
        return None

    def _in_tuple(self, batch: object) -> Inputs:
        """(ids, mask, labels) for `forward(ids, attention_mask=None)` gives ids and mask: the last item is a target."""
        items = batch if isinstance(batch, (tuple, list)) else [batch]
        count = max(1, sum(p.kind != p.KEYWORD_ONLY for p in self._required))
        optional = [p.name for p in self._named[count:] if p.default is None and p.name not in _OTHER_KEYS]
        takes_mask = _MASK in optional or inspect.Parameter.VAR_KEYWORD in self._kinds
        has_mask = takes_mask and self._has_mask is not False and _is_padding_mask(items[count:], items[0])
        self._has_mask = has_mask if self._has_mask is None else self._has_mask
        unclear = [p.name for p in self._named[count + has_mask : len(items) - 1] if p.name in optional]
        if unclear or has_mask != self._has_mask or (has_mask and optional[:1] != [_MASK]):
            raise ValueError(
                f"cannot tell whether the model takes {unclear or [_MASK]} from {describe(batch)}; pass inputs=0, or a "
                "function such as inputs=lambda batch: {'input_ids': batch[0], 'attention_mask': batch[1]}"
            )
        return tuple(items[:count]), {_MASK: items[count]} if has_mask else {}

    def _in_dict(self, batch: Mapping[str, object]) -> Inputs:
        """`forward` gets the entries that it names. Its `**kwargs` get every other tensor but labels and ids."""
        takes_any = inspect.Parameter.VAR_KEYWORD in self._kinds
        kwargs = {p.name: batch[p.name] for p in self._named if p.name in batch}
        keys = [key for key in batch if key in _INPUT_KEYS or len(batch) == 1]
        if kwargs and all(p.name in kwargs for p in self._required or self._named[:1]):
            keys = []
        elif takes_any and not self._named and (len(keys) != 1 or len(self._kinds) == 1):
            return (), dict(batch)
        elif len(keys) != 1 or len(self._required) > 1:
            raise ValueError(
                f"cannot tell the model's input in {describe(batch)}; pass inputs= a key, or a function of the batch"
            )
        more = [key for key, x in batch.items() if takes_any and isinstance(x, (Tensor, numpy.ndarray))]
        kwargs |= {key: batch[key] for key in more if key not in _OTHER_KEYS}
        return tuple(batch[key] for key in keys), {key: x for key, x in kwargs.items() if key not in keys}


class Batches:
    """Every batch of the unsharded data, in order. Batch i is the turn of rank i % (number of ranks)."""

    def __init__(self, loader: Iterable[object], find: InputFinder, ranks: Ranks) -> None:
        if isinstance(loader, (Tensor, numpy.ndarray)):
            raise TypeError("loader must yield batches, got one array; pass x.split(batch_size), or call mc(x)")
        if isinstance(loader, (str, Mapping)) or not isinstance(loader, Iterable):
            raise TypeError(f"loader must be a DataLoader or another iterable of batches, got {type(loader).__name__}")
        self._loader = in_data_order(loader, ranks) if isinstance(loader, data.DataLoader) else loader
        self._find, self._ranks = find, ranks

    def __length_hint__(self) -> int:
        return operator.length_hint(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        loader, rank, size = self._loader, self._ranks.rank, self._ranks.size
        if size > 1 and isinstance(loader, data.DataLoader) and loader.batch_sampler is not None:
            indexed = not isinstance(loader.dataset, data.IterableDataset)
            if indexed and type(loader).__iter__ is data.DataLoader.__iter__:
                yield from self._load_own(loader, loader.batch_sampler)
                return
        for number, content in enumerate(loader):
            inputs = self._find(content)
            total = checksum(_tree.leaves(inputs, Tensor)) if size > 1 else 0
            yield Batch(_rows(inputs), total, content, inputs if number % size == rank else None)

    def _load_own(self, loader: data.DataLoader, indices: Iterable[Iterable[int]]) -> Iterator[Batch]:
        rank, size = self._ranks.rank, self._ranks.size
        everyone, own = itertools.tee(map(list, indices))
        contents = iter(with_indices(loader, itertools.islice(own, rank, None, size)))
        for number, members in enumerate(everyone):
            content = next(contents) if number % size == rank else None
            inputs = self._find(content) if number % size == rank else None
            if inputs is not None and _rows(inputs) != len(members):
                raise ValueError(
                    f"the loader made {_rows(inputs)} rows of {len(members)} examples, so other ranks cannot number "
                    "theirs; pass iter(loader), and every rank reads every batch"
                )
            yield Batch(len(members), zlib.crc32(repr(members).encode()), content, inputs)


def is_encoding(argument: Mapping[str, object], model: nn.Module) -> bool:
    """Whether a lone argument holds the model's keywords, as a tokenizer's output does, and is no input of its own."""
    first = next(iter(inspect.signature(model.forward).parameters.values()), None)
    if first is None or first.kind == first.VAR_KEYWORD:
        return True
    return first.name in argument and (not isinstance(argument, dict) or first.name in ("input_ids", "pixel_values"))


def without_cache(model: nn.Module, inputs: Inputs) -> Inputs:
    """Adds `use_cache=False` for a Hugging Face decoder. By default it returns a cache object, which no plan can."""
    if not hasattr(model, "config"):
        return inputs
    (args, kwargs), parameters = inputs, inspect.signature(model.forward).parameters
    given = dict(zip(parameters, args, strict=False)) | kwargs
    is_open = "use_cache" in parameters and parameters["use_cache"].default is None and "use_cache" not in given
    return (args, kwargs | {"use_cache": False}) if is_open and given.get("past_key_values") is None else inputs


def may_be_padded(inputs: Inputs) -> bool:
    """A quick look for a mask whose values can be read."""
    args, kwargs = inputs
    given = [
        x for part in (*args, kwargs) if isinstance(part, Mapping) for k, x in part.items() if str(k).endswith("_mask")
    ]
    masks = [x for x in (*args[1:], *given) if isinstance(x, Tensor) and x.dim() == 2]
    return any(not x.is_meta and not (x.is_cuda and torch.cuda.is_current_stream_capturing()) for x in masks)


def describe(batch: object) -> str:
    if isinstance(batch, Mapping):
        return f"a dict with the keys {list(batch)}"
    return f"a {type(batch).__name__}" + (f" of {len(batch)} items" if isinstance(batch, Sized) else "")


def _rows(inputs: Inputs) -> int:
    for tensor in _tree.leaves(inputs, Tensor):
        if tensor.dim():
            return tensor.shape[0]  # `len` would fix the size in an export
    found = ", ".join(type(value).__name__ for value in (*inputs[0], *inputs[1].values())) or "nothing"
    raise ValueError(f"the model's input in a batch holds no tensor with a batch axis (found {found}); see inputs=")


def _is_padding_mask(rest: Sequence[object], x: object) -> bool:
    """Whether `rest[0]` has, for each sequence in `x`, a run of ones with zeros after it, or all with zeros before."""
    if not rest or not isinstance(rest[0], (Tensor, numpy.ndarray)) or rest[0].ndim != 2 or rest[0].shape[1] < 2:
        return False
    mask = torch.as_tensor(rest[0]).float()
    fits = mask.shape == getattr(x, "shape", ())[:2] and ((mask == 0) | (mask == 1)).all() and mask.any(1).all()
    return bool(fits and ((mask.diff() <= 0).all() or (mask.diff() >= 0).all()))

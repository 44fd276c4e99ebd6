"""The checked way into the kernels of chains."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._keys import Mask
from ..._keys.chain import Normalise, Operand, Store
from ..launches import check
from ..workspace import Workspace
from .code import Arguments, Op, assemble
from .descriptions import Chain


class Counters:
    """Hands out int32 zeros. One launch clears enough of them for all the norms of a usual chunk."""

    BLOCK = 1 << 16

    def __init__(self) -> None:
        self._left: Tensor | None = None

    def __call__(self, count: int, device: torch.device) -> Tensor:
        if self._left is None or len(self._left) < count:
            self._left = torch.zeros(max(count, self.BLOCK), dtype=torch.int32, device=device)
        taken, self._left = self._left[:count], self._left[count:]
        return taken


class Context(NamedTuple):
    """What all the launches of one chunk share."""

    workspace: Workspace
    state: Tensor | None = None  # a `Draw`'s
    words: Mapping[Mask, Tensor] = {}  # of the masks that have been drawn already
    counters: Counters | None = None

    def words_of(self, mask: Mask) -> Tensor:
        if mask in self.words:
            return self.words[mask]
        from ..triton.mask.words import dropped_words

        return dropped_words(mask, self.checked_state(mask))

    def checked_state(self, mask: Mask) -> Tensor:
        state = self.state
        if state is None or state.shape not in ((3,), (3 + mask.examples,)) or state.dtype != torch.int64:
            raise ValueError(f"state must be 3 or {3 + mask.examples} values in int64, got {state}")
        return state.contiguous()


class Launch(NamedTuple):
    """A prepared call. `run` takes its tensors, in any strides, and returns what its chain stores."""

    run: Callable[[Sequence[Tensor], Context], list[Tensor]]
    fused: bool  # it is all in kernels of this package
    note: str  # how it runs


class Binder:
    """Finds the arguments for a chain's code. That draws the masks which the kernel reads, and sums for a norm."""

    def __init__(self, chain: Chain, drawn: Mask | None = None) -> None:
        self.chain, self.drawn, self.code = chain, drawn, assemble(chain, drawn)

    def __call__(
        self, x: Tensor | None, operands: Sequence[Tensor], context: Context
    ) -> tuple[Arguments, list[Tensor]]:
        """The arguments, and the results among them. A kernel that computes the input itself needs no `x`."""
        chain, tensors, results = self.chain, iter(operands), []
        arguments: list[Tensor | float] = [0.0 if x is None else self._dense("input", x, chain.input, context)]
        for link in chain.links:
            if isinstance(link, Mask):
                arguments += [0.0 if link == self.drawn else context.words_of(link), float(link.scale)]
            elif isinstance(link, Normalise):
                arguments += self._statistics(link, arguments, context)
            elif isinstance(link, Store):
                rows, channels, *space = chain.result_shape
                result = torch.empty(rows, *space, channels, dtype=link.dtype, device=chain.device)
                results.append(result.movedim(-1, 1))
                arguments.append(result)
            elif isinstance(link.operand, Operand):
                arguments.append(self._dense("operand", next(tensors, None), link.operand, context))
            else:
                arguments.append(float(link.operand))
        return arguments, results

    def _dense(self, name: str, x: Tensor | None, operand: Operand, context: Context) -> Tensor:
        chain = self.chain
        x = check(name, x, operand.shape(chain.samples, chain.shape), operand.dtype, chain.device)
        return context.workspace.channels_last(x)

    def _statistics(self, norm: Normalise, arguments: Arguments, context: Context) -> tuple[Tensor, Tensor]:
        """The kernel that sums computes the links before the norm too, and stores nothing of them."""
        from ..triton.chain.norms import scale_and_shift

        kept = [at for at in range(len(arguments)) if self.code[at].op != Op.STORE]
        code, zeros = tuple(self.code[at] for at in kept), context.counters or Counters()
        return scale_and_shift(self.chain, norm, code, [arguments[at] for at in kept], zeros)

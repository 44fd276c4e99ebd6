"""The definition of a chain."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys import Mask
from .._keys.chain import Activate, Add, Link, Multiply, Normalise, Operand, Store
from .._keys.fusion import Activation, Operands, Prologue
from ._activations import activate
from ._masks import drop


def run_chain(
    x: Tensor, samples: int, examples: int, links: Sequence[Link], operands: Sequence[Tensor], state: Tensor | None
) -> list[Tensor]:
    """What the links store. Nothing is rounded on the way, and half types are computed in float32.

    `x` is (rows, channels, *space), with the rows of all the samples or of one. Operands have their `Operand.shape`.
    """
    y = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(0, (-1, examples))
    y, tensors, results = y.expand(samples, *y.shape[1:]).flatten(0, 1), iter(operands), []

    def value(operand: Operand | float) -> Tensor | float:
        if not isinstance(operand, Operand):
            return operand
        tensor = next(tensors).to(y.dtype).unflatten(0, (samples if operand.samples else 1, -1))
        return tensor.expand(samples, examples, *tensor.shape[2:]).flatten(0, 1)

    for link in links:
        match link:
            case Multiply(operand):
                y = y * value(operand)
            case Add(operand):
                y = y + value(operand)
            case Activate(Activation.PRELU, slope):
                y = torch.where(y > 0, y, y * value(slope))
            case Activate(activation):
                y = activate(y, activation)
            case Mask():
                y = drop(y, Prologue(mask=link), Operands(state))
            case Normalise(None, eps):
                y = F.layer_norm(y.movedim(1, -1), y.shape[1:2], eps=eps).movedim(-1, 1)
            case Normalise(int(groups), eps):
                grouped = y.reshape(len(y), groups, -1)
                y = F.layer_norm(grouped, grouped.shape[2:], eps=eps).view(y.shape)
            case Store(dtype):
                results.append(y.to(dtype))
    return results

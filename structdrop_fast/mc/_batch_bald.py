"""BatchBALD: a batch whose labels together say most about which sample is right, chosen one example at a time.

After the labels y of the batch so far, the T samples have the posterior weights w(y). A candidate then adds

    E_y[ H(sum_t w_t p_t) - sum_t w_t H(p_t) ]

to the mutual information, where p_t is its distribution under sample t. With no labels that is its BALD score.

The formula takes a second label of one input for a fresh draw, and soon asks for it. A real one would be the same, so a
copy of a chosen example waits until no other is left.
"""

import math
from typing import IO

import numpy
import torch
from torch import Tensor

from .. import _tree
from .._tree import Inputs, Tree
from ..metrics._uncertainty import entropy_of
from ._dataset.batches import Selector
from ._dataset.predict import Callback, Job
from ._dataset.ranks import Ranks
from ._predictor import Predictor
from ._reduce import tasks
from ._reduce.moments import JOINT, probabilities, tempered
from ._runtime.read import Reading

_LABELLINGS = 512  # the most values of y that are followed
_RESOLVED = 1e-6  # nats: an entropy of w under this leaves no gain that float32 could show
_ROUNDING = 1e-5  # examples whose probabilities all agree so closely are copies
_BLOCK = 1 << 18  # values that a thread works on at once


def sampling_job(predictor: Predictor, selector: Selector, callback: Callback) -> Job:
    """A `predict` whose callback gets probabilities (examples, T, classes)."""

    def reduce(inputs: Inputs, seed: int, first: int, _: Reading) -> Tensor:
        output = predictor._reduce(inputs, seed, first, Reading(joined=True, raw=True))
        return _distributions(output, predictor._heads(), predictor._temperatures())

    return Job(predictor._module(), reduce, selector, callback, None, predictor._heads)


def _distributions(output: Tree, found: tasks.Heads, temperatures: list[float]) -> Tensor:
    pairs = zip(found, _tree.leaves(output, Tensor), strict=True)
    heads = [(head, y) for head, y in pairs if head and head.link != "identity"]
    if not heads:
        raise ValueError("score='batch_bald' needs probabilities, and a regression gives none; use score='variance'")
    if len(heads) > 1:
        raise ValueError(f"the model has {len(heads)} outputs that could be scored; choose one with task=")
    ((head, chunk),) = heads
    axis, (samples, examples, *rest) = tasks.check_head(head, chunk), chunk.shape
    width = rest[axis - 1] if head.link in JOINT else 1
    if math.prod(rest) != width:
        raise ValueError(
            f"score='batch_bald' needs one label for each example, but {head.path}, of shape {(examples, *rest)}, "
            f"predicts {math.prod(rest) // width}; use score='power_bald'"
        )
    members = chunk.reshape(samples, examples, width, 1).chunk(len(temperatures))
    values = torch.cat([tempered(y, head.link, 2, own) for y, own in zip(members, temperatures, strict=True)])
    probs = probabilities(head.link, values)[..., 0].transpose(0, 1)
    probs = probs if head.link in JOINT else torch.cat([1 - probs, probs], 2).clamp_min(0)
    return (probs / probs.sum(2, keepdim=True)).float().cpu()


class Candidates:
    """This rank's part of the pool. Its probabilities lie in a file, which is read once for each choice."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: list[int] = []
        self._shape = (0, 0)

    def add(self, probs: Tensor, places: Tensor) -> None:
        if self._places and probs.shape[1:] != self._shape:
            raise ValueError(f"the model gives {self._shape[1]} classes for one batch and {probs.shape[2]} for another")
        self._shape = probs.shape[1], probs.shape[2]
        self._places += places.tolist()
        self._file.write(probs.numpy().tobytes())

    @torch.autocast("cpu", enabled=False)
    def choose(self, k: int, samples: int, seed: int, ranks: Ranks, progress: bool) -> Tensor:
        from tqdm.auto import trange  # it looks for a notebook on import

        generator, chosen = torch.Generator().manual_seed(seed), list[int]()
        places = torch.tensor(self._places, dtype=torch.int64, device="cpu")
        copies = torch.zeros_like(places)  # of each candidate in the batch; k or more once it is in there itself
        joint = prior = torch.full((1, samples), 1 / samples, dtype=torch.float64, device="cpu")
        latest = None
        for _ in trange(k, desc="choose", unit="example", disable=not progress or ranks.rank > 0):
            offer = None
            with ranks.attempt():
                if self._places:
                    gains = self._scan(joint, latest, copies)
                    row = int(gains.masked_fill_(copies > copies.min(), -math.inf).argmax())
                    offer = int(copies[row]), -float(gains[row]), self._places[row], self._read(row, 1)[0].numpy()
            *_, place, probs = min(filter(None, ranks.exchange(offer)))
            chosen.append(place)
            copies[places == place] = k
            latest = torch.from_numpy(probs)
            joint = extended(joint, latest, generator)
            # With none left, the labels would tell all samples apart, so a new batch begins.
            joint = joint / joint.sum() if len(joint) else prior
        return torch.tensor(chosen, device="cpu")

    def _scan(self, joint: Tensor, latest: Tensor | None, copies: Tensor) -> Tensor:
        """Each candidate's gain. Those that equal the latest choice are counted in `copies`."""
        step = max(1, _BLOCK * torch.get_num_threads() // (self._shape[1] * max(joint.shape)))
        result = joint.new_empty(len(self._places))  # small results between the blocks would fragment the heap
        for first in range(0, len(result), step):
            probs, rows = self._read(first, step), slice(first, first + step)
            result[rows] = gains(joint, probs)
            if latest is not None:
                copies[rows] += (probs - latest).abs_().amax((1, 2)) <= _ROUNDING
        return result

    def _read(self, first: int, count: int) -> Tensor:
        size = 4 * math.prod(self._shape)
        self._file.seek(first * size)
        values = numpy.frombuffer(bytearray(self._file.read(count * size)), numpy.float32)
        return torch.from_numpy(values).view(-1, *self._shape)


def gains(joint: Tensor, probs: Tensor) -> Tensor:
    """The formula above for probs (examples, T, classes). `joint` is P(y, t), with a row for each labelling y."""
    chance = joint.sum(1)
    # Subnormal products would be slow, and count for nothing.
    posterior, probs = (joint / chance[:, None]).float().clamp_min_(1e-18), probs.clamp_min(1e-18)
    mixed = probs.mT.contiguous() @ posterior.T
    return -mixed.log().mul_(mixed).sum(1).double() @ chance - entropy_of(probs).double() @ joint.sum(0)


def extended(joint: Tensor, probs: Tensor, generator: torch.Generator) -> Tensor:
    """`joint` with one more example's label, of distribution (T, classes). Too many labellings are sampled from.

    A labelling adds at most P(y) H(w(y)) to any gain, so that is its size in priority sampling, which is unbiased.
    Sampling by P(y) alone would soon keep only labellings that single out one sample, for which every gain is 0.
    """
    joint = (joint[:, None] * probs.T).flatten(0, 1)
    chance = joint.sum(1)
    entropy = entropy_of(joint / chance[:, None])  # NaN for an impossible y, which is then dropped too
    joint, size = joint[entropy > _RESOLVED], (chance * entropy)[entropy > _RESOLVED]
    if len(joint) > _LABELLINGS:
        priority, order = (size / (1 - torch.empty_like(size).uniform_(generator=generator))).topk(_LABELLINGS + 1)
        joint = joint[order[:-1]] * (priority[-1] / size[order[:-1], None]).clamp_min(1)
    return joint

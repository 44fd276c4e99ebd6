"""BatchBALD: a batch whose labels together say most about which sample is right, chosen one example at a time.

After the labels y of the batch so far, the T samples have the posterior weights w(y). A candidate then adds

    E_y[ H(sum_t w_t p_t) - sum_t w_t H(p_t) ]

to the mutual information, where p_t is its distribution under sample t. With no labels that is its BALD score.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import IO

import numpy
import torch
from torch import Tensor, nn

from .._tree import Tree
from ..metrics._uncertainty import entropy_of
from ._dataset.batches import Inputs, Selector
from ._dataset.predict import Callback, Job
from ._dataset.ranks import Ranks
from ._deep_ensemble import DeepEnsemble
from ._monte_carlo import MonteCarlo, new_seed
from ._reduce import tasks
from ._reduce.diagnose import diagnose
from ._reduce.moments import JOINT, probabilities, tempered

_LABELLINGS = 512  # the most values of y that are followed
_RESOLVED = 1e-6  # nats: an entropy of w under this leaves no gain that float32 could show
_BLOCK = 1 << 18  # values that a thread works on at once


def stream_samples(
    predictor: MonteCarlo | DeepEnsemble,
    model: nn.Module,
    loader: Iterable[object],
    selector: Selector,
    callback: Callback,
    progress: bool,
    shard: bool,
) -> None:
    """As `predict`, but the callback gets probabilities (examples, T, classes), and a sample is one subnetwork."""
    draw: Callable[[Inputs, int, int], Tree]
    if isinstance(predictor, MonteCarlo):
        if predictor.extra_layers:
            raise ValueError(
                "score='batch_bald' needs the same masks for all examples, which extra_layers do not give; "
                "use sd.convert on the model, or score='power_bald'"
            )
        shared = copy.copy(predictor)
        shared.masks = "shared"
        samples, seed, draw = shared.samples, shared.seed, functools.partial(shared._reduce, raw=True)
    else:
        samples, seed, draw = len(predictor.models), 0, lambda inputs, *_: predictor.sample(*inputs[0], **inputs[1])
    task = tasks.Task(predictor.task, predictor.class_axis, predictor.outputs, True, predictor.temperature)

    def reduce(inputs: Inputs, seed: int, first: int, _: bool) -> Tensor:
        output = draw(inputs, seed, first)
        diagnose(predictor, model, task, inputs, output)
        return _distributions(task, output)

    settings = {"samples": samples, "seed": seed, "drawn_seed": new_seed() if seed is None else seed, **task.as_json()}
    Job(model, reduce, selector, callback, None).run(loader, lambda: settings, progress, shard)


def _distributions(task: tasks.Task, output: Tree) -> Tensor:
    heads = [head for head in tasks.heads(task, output) if head and head.link != "identity"]
    if not heads:
        raise ValueError(
            f"score='batch_bald' needs probabilities, and task={task.task!r} gives none; use score='variance'"
        )
    if len(heads) > 1:
        raise ValueError(f"the model has {len(heads)} outputs that could be scored; choose one with task=")
    (head,) = heads
    axis, (samples, examples, *rest) = tasks.check_head(head), head.chunk.shape
    width = rest[axis - 1] if head.link in JOINT else 1
    if math.prod(rest) != width:
        raise ValueError(
            f"score='batch_bald' needs one label for each example, but {head.path}, of shape {(examples, *rest)}, "
            f"predicts {math.prod(rest) // width}; use score='power_bald'"
        )
    values = tempered(head.chunk.reshape(samples, examples, width, 1), head.link, 2, task.temperature)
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
        taken = torch.zeros_like(places, dtype=torch.bool)
        joint = prior = torch.full((1, samples), 1 / samples, dtype=torch.float64, device="cpu")
        for _ in trange(k, desc="choose", unit="example", disable=not progress or ranks.rank > 0):
            offer = None
            with ranks.attempt():
                if not taken.all():
                    gains = self._gains(joint).masked_fill_(taken, -math.inf)
                    row = int(gains.argmax())
                    offer = -float(gains[row]), self._places[row], self._read(row, 1)[0].numpy()
            _, place, probs = min(filter(None, ranks.exchange(offer)))
            chosen.append(place)
            taken |= places == place
            joint = extended(joint, torch.from_numpy(probs), generator)
            joint = joint if len(joint) else prior  # the labels would tell all samples apart, so a new batch begins
        return torch.tensor(chosen, device="cpu")

    def _gains(self, joint: Tensor) -> Tensor:
        step = max(1, _BLOCK * torch.get_num_threads() // (self._shape[1] * max(joint.shape)))
        return torch.cat([gains(joint, self._read(first, step)) for first in range(0, len(self._places), step)])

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
    doubt = entropy_of(joint / chance[:, None])
    joint, size = joint[doubt > _RESOLVED], (chance * doubt)[doubt > _RESOLVED]  # NaN, of an impossible y, fails too
    if len(joint) > _LABELLINGS:
        priority, order = (size / (1 - torch.empty_like(size).uniform_(generator=generator))).topk(_LABELLINGS + 1)
        joint = joint[order[:-1]] * (priority[-1] / size[order[:-1], None]).clamp_min(1)
    return joint

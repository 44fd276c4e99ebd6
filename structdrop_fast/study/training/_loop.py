"""Training one network. Each epoch's randomness follows from the seed, so resuming needs no generator's state."""

import dataclasses
import hashlib
import math
import sys
import time
from pathlib import Path
from typing import NoReturn, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from .._errors import CommandError, DivergedError
from .._presets import Recipe
from ..data._sets import Images
from ..storage._formats import Format
from . import _checkpoint
from ._augment import augment
from ._checkpoint import Architecture, Checkpoint
from ._devices import Ranks
from ._inference import one_pass

_MOMENTUM = 0.9
_NORM_MOMENTUM = 0.1
_WEIGHT_DECAY = 1e-4


@dataclasses.dataclass(frozen=True)
class Job:
    architecture: Architecture
    recipe: Recipe
    seed: int
    classes: tuple[str, ...]
    train: Images
    validation: Images  # if it is empty, the last epoch is kept


class _Best(TypedDict):
    epoch: int
    score: list[float]  # validation accuracy, and minus the NLL
    state_dict: dict[str, Tensor]


class _State(TypedDict):
    epoch: int
    ranks: int
    best: _Best | None
    state_dict: dict[str, Tensor]
    optimizer: dict[str, object]


_FORMAT = Format[_State]("state", tensors=True)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8], "little")


def fit(job: Job, state: Path, ranks: Ranks, *, title: str) -> Checkpoint:
    """Trains from the file `state`, if it exists, and replaces it after each epoch. Only rank 0 touches it."""
    if min(job.recipe.batch_size, len(job.train)) < 2 * ranks.count:
        raise CommandError(f"BatchNorm needs 2 images on each rank: batches must have at least {2 * ranks.count}")
    run = _Run(job, ranks)
    run.restore(state)
    epochs, quiet = job.recipe.epochs, None if ranks.rank == 0 else True
    total, done = epochs * run.steps, run.epoch * run.steps
    with tqdm(desc=title, total=total, initial=done, unit="batch", disable=quiet, leave=False) as bar:
        while run.epoch < epochs:
            start = time.perf_counter()
            loss = run.train_epoch(bar)
            if not (math.isfinite(loss) and all(value.isfinite().all() for value in run.model.state_dict().values())):
                raise DivergedError(
                    f"{title} diverged in epoch {run.epoch}: its loss or weights are not finite; "
                    f"try a --learning-rate below {job.recipe.learning_rate:g}, with another --out"
                )
            remark = ranks.lead(lambda: run.end_epoch(state))
            if ranks.rank == 0:
                seconds = time.perf_counter() - start
                bar.write(f"{title}: epoch {run.epoch}/{epochs}, loss {loss:.3f}{remark}, {seconds:.1f} s", sys.stderr)
    return run.checkpoint()


class _Run:
    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self.ranks = job, ranks
        self.mean = job.train.mean()
        torch.manual_seed(derive_seed(job.seed, "weights"))
        self.model: nn.Module = job.architecture.build(len(job.classes), len(self.mean)).to(ranks.device)
        _unstride_narrow_shortcuts(self.model)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), job.recipe.learning_rate, _MOMENTUM, weight_decay=_WEIGHT_DECAY, fused=True
        )
        # Batches are equally large, give or take one image, so that BatchNorm never sees a remnant.
        self.steps = min(math.ceil(len(job.train) / job.recipe.batch_size), len(job.train) // (2 * ranks.count))
        self.epoch = 0
        self.best: _Best | None = None  # rank 0 keeps it up

    def train_epoch(self, bar: "tqdm[NoReturn]") -> float:
        """Returns the mean loss."""
        job, ranks, device = self.job, self.ranks, self.ranks.device
        shuffle = torch.Generator().manual_seed(derive_seed(job.seed, "order", self.epoch))
        torch.manual_seed(derive_seed(job.seed, "masks", self.epoch, ranks.rank))
        self.optimizer.param_groups[0]["lr"] = job.recipe.rate_in(self.epoch)
        self.model.train()
        mean, total = self.mean.to(device), torch.zeros((), device=device)
        norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)]
        batches = torch.randperm(len(job.train), generator=shuffle).tensor_split(self.steps)
        for step, rows in enumerate(batches, start=self.epoch * self.steps + 1):
            for norm in norms:  # a plain mean at first, or the initial variance of 1 would outlast a short run
                norm.momentum = max(_NORM_MOMENTUM, 1 / step)
            batch = job.train[rows.tensor_split(ranks.count)[ranks.rank]]
            inputs = augment(_checkpoint.centre(batch.pixels.to(device), mean), job.recipe.augment)
            loss = F.cross_entropy(self.model(inputs), batch.labels.to(device), reduction="sum")
            self.optimizer.zero_grad()
            (loss / len(rows)).backward()
            if ranks.count > 1:
                ranks.add_up([_gradient(parameter) for parameter in self.model.parameters()])
            self.optimizer.step()
            total += loss.detach()
            bar.update()
        ranks.add_up([total])
        ranks.add_up([buffer for buffer in self.model.buffers() if buffer.is_floating_point()], scale=1 / ranks.count)
        self.epoch += 1
        return total.item() / len(job.train)

    def end_epoch(self, path: Path) -> str:
        """Keeps the weights if they are the best so far, and saves the state. Returns a remark for the log."""
        remark, validation = "", self.job.validation
        if len(validation):
            logits = one_pass(self.model.eval(), self.mean, validation)
            accuracy = (logits.argmax(1) == validation.labels).double().mean().item()
            nll = F.cross_entropy(logits.double(), validation.labels).item()
            remark = f", validation accuracy {accuracy:.1%} and NLL {nll:.3f}"
            if math.isfinite(nll) and (self.best is None or [accuracy, -nll] > self.best["score"]):
                self.best = {"epoch": self.epoch, "score": [accuracy, -nll], "state_dict": self._weights()}
        ranks, weights, optimizer = self.ranks.count, self._weights(), self.optimizer.state_dict()
        state = _State(epoch=self.epoch, ranks=ranks, best=self.best, state_dict=weights, optimizer=optimizer)
        _FORMAT.save(path, state)
        return remark

    def restore(self, path: Path) -> None:
        state = self.ranks.lead(lambda: _FORMAT.load(path) if path.exists() else None)
        if state is None:
            return
        with _FORMAT.reading(path):
            if state["ranks"] != self.ranks.count:
                raise CommandError(
                    f"{path.parent} was started with {state['ranks']} ranks, and cannot go on with {self.ranks.count}"
                )
            self.model.load_state_dict(state["state_dict"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.epoch, self.best = int(state["epoch"]), state["best"]

    def checkpoint(self) -> Checkpoint:
        kept = self.best or _Best(epoch=self.epoch, score=[], state_dict=self._weights())
        return Checkpoint(self.job.architecture, self.job.classes, self.mean, kept["state_dict"], kept["epoch"])

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}


def _unstride_narrow_shortcuts(model: nn.Module) -> None:
    """Subsamples their input instead, which is the same function.

    oneDNN's channels-last backward of a strided 1x1 convolution overruns a buffer when there are fewer input channels
    than a vector holds: 8 under AVX2, and 16 under AVX-512 (github.com/uxlfoundation/oneDNN/issues/6035).
    """
    for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
        if (conv.kernel_size, conv.stride) == ((1, 1), (2, 2)) and conv.in_channels < 16:
            conv.stride = (1, 1)
            conv.register_forward_pre_hook(lambda _, inputs: inputs[0][..., ::2, ::2])


def _gradient(parameter: nn.Parameter) -> Tensor:
    """A branch that this rank skipped has none, and another rank's may."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad

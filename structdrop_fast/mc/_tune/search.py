"""The search: many candidates see a few examples, and the better ones see more."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ... import _tree
from ..._tree import Inputs
from ...nn._structure import structural_copy
from .._monte_carlo import MonteCarlo
from . import places, tail
from .candidate import Dropout, rates_of
from .data import Batch, Reader, scores_of
from .scores import Gap, Samples

Progress = Callable[[str, range], Iterable[int]]  # of a step's title and the numbers of its batches

_LOWEST_RATE = 0.01
_HEAD_RATES = (_LOWEST_RATE, 0.1, 0.3, 0.5)
_RATES = (0.03, 0.1, 0.3)
_SAFE = 0.01  # the most by which the winner's NLL may exceed temperature scaling's
_FIRST_ROUND = 128  # labels, at least
# What a round may spend: this many multiply-adds, but within these numbers of passes over 2,000 examples.
_WORK, _PASSES = 3e12, (3, 12)
_CHUNK_BYTES = 32 << 20  # every live candidate keeps its buffers


@dataclasses.dataclass(eq=False)
class Trial:
    """A candidate, and what it has predicted for the batches that it has seen."""

    dropout: Dropout
    share: float  # of a pass that is sampled
    known: list[str]  # the modules that it need not run
    mc: MonteCarlo | None  # None once it is dropped
    logits: list[Tensor] = dataclasses.field(default_factory=list)
    temperature: float = 1.0
    losses: Tensor = dataclasses.field(default_factory=lambda: torch.zeros(0))  # in its latest round

    @property
    def nll(self) -> float:
        return float(self.losses.mean().nan_to_num(math.inf))


class Search:
    """The first `choosing` of the batches serve every choice. The rest are only predicted, at the end."""

    def __init__(
        self,
        model: nn.Module,
        batches: list[Batch],
        choosing: int,
        reader: Reader,
        samples: int,
        seed: int,
        progress: Progress,
    ) -> None:
        self.model, self.batches, self.choosing, self.reader = model, batches, choosing, reader
        self.count, self.seed, self._progress = samples, seed, progress
        self.trials: list[Trial] = []
        self.plain: list[Samples] = []  # for each batch
        self._indices: list[Tensor] = []
        self._device = next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
        self._calls = places.calls_of(model, self.example(0))
        self.has_functional = tail.has_functional_dropout(structural_copy(model), self.example(0))
        self._work = max(1, self._calls[-1].end)
        self._known: dict[int, list[str]] = {}
        low, high = _PASSES
        self._allowance = max(low * reader.examples, min(_WORK / self._work, high * 2000))

    def run(self) -> tuple[Trial, list[Trial]]:
        """The winner, and all the finalists."""
        self._predict([], 1, "plain model")  # so that a mistake in the labels shows at once
        labels = max(1, len(self.plain[0].labels))
        first = min(self.choosing, max(self.choosing // 8, math.ceil(_FIRST_ROUND / labels)))
        head, *stages = places.places_of(self.model, self.example(0), self._calls)
        alive = self._screen(head, stages, first)
        fallback, seen = self.trials[0], first
        middle = min(3 * first, self.choosing)
        # Each round: how many candidates it takes, how far it goes, and how far it pays for.
        rounds = [(10, middle, middle)] * (middle < self.choosing) + [(5, self.choosing, len(self.batches))]
        for most, stop, paid in rounds:
            kept = self._affordable(self._promising(alive), self._examples(seen, paid), must=True)[:most]
            alive = self._keep([trial for trial in self.trials if trial in kept or trial is fallback])
            self._round(alive, stop, f"the best {len(alive)}")
            seen = stop
        winner = self._choose(alive)
        self._predict(alive, len(self.batches), "report")
        return winner, alive

    def samples(self, trial: Trial | None, part: slice) -> Samples:
        """In these batches. None is the plain model."""
        plain = self.plain[part]
        logits = [batch.logits for batch in plain] if trial is None else trial.logits[part]
        labels, owners = torch.cat([batch.labels for batch in plain]), torch.cat([batch.owners for batch in plain])
        if not len(labels):
            raise ValueError(f"too few labels differ from ignore_index={self.reader.ignore_index} to tune on")
        return Samples(torch.cat(logits, 1), labels, owners)

    def _screen(self, head: places.Place, stages: list[places.Place], stop: int) -> list[Trial]:
        """Each kind goes a stage further back while it is promising, at its best rate so far and at a lower one."""
        dropouts = [Dropout(kind, p, where) for kind, where in head.items() for p in _HEAD_RATES]
        if (own_rates := rates_of(self.model)) or self.has_functional:
            dropouts.append(Dropout("own", None))
        self._round(self._begin(dropouts), stop, "head")
        if own_rates:
            own = self._begin([Dropout("own", p) for p in _RATES if own_rates != {p}])
            self._round(self._affordable(own, self._examples(0, stop), share=0.5), stop, "own dropout")
        latest: dict[str, Trial] = {}  # each kind's best in the deepest place that it has been tried in
        for depth, stage in enumerate(stages):
            going = {trial.dropout.kind: trial.dropout.p for trial in self._promising(list(latest.values()))}
            rates = [(kind, p) for kind in stage if kind not in latest for p in _RATES]
            for step in (0, 1):
                ladder = (_LOWEST_RATE, *_RATES)
                rates += [(kind, ladder[max(0, ladder.index(p) - step)]) for kind, p in going.items() if kind in stage]
            level = self._begin([Dropout(kind, p, stage[kind]) for kind, p in rates])
            if depth:
                level = self._affordable(level, self._examples(0, stop), share=0.4)
            self._round(level, stop, f"stage {depth + 1} from the head")
            latest |= {trial.dropout.kind: trial for trial in sorted(level, key=lambda trial: -trial.nll)}
            self._keep([self.trials[0], *self._promising(self.trials)])
        return [trial for trial in self.trials if trial.mc]

    def _begin(self, dropouts: list[Dropout]) -> list[Trial]:
        trials = []
        for dropout in dict.fromkeys(dropouts):
            if any(trial.dropout == dropout for trial in self.trials):
                continue
            model = dropout.apply(structural_copy(self.model))
            if (first := tail.first_mask(model, self._calls, self.example(0), dropout.functional)) is None:
                continue
            if first not in self._known:
                self._known[first] = tail.known_before(self.model, self._calls, first, self.example(-1))
            known, share = self._known[first], 1 - self._calls[first].start / self._work
            options: _tree.Tree = {
                "seed": self.seed,
                "stratified": True,
                "memory_budget": _CHUNK_BYTES,
                "functional": dropout.functional,
                "cuda_graphs": False,
            }
            trials.append(Trial(dropout, share, known, MonteCarlo(tail.Tail(model, known), self.count, **options)))
        return trials

    def _round(self, trials: list[Trial], stop: int, title: str) -> None:
        self.trials += [trial for trial in trials if trial not in self.trials]
        trials = [trial for trial in trials if len(trial.logits) < stop]
        self._predict(trials, stop, title)
        scaled = self.samples(None, slice(stop)).best_temperature() if trials else 1.0
        for trial in trials:
            samples = self.samples(trial, slice(stop))
            trial.temperature = samples.best_temperature(scaled)
            trial.losses = samples.losses(trial.temperature)
            if trial is not self.trials[0] and (samples.logits == samples.logits[0]).all():
                self.trials.remove(trial)  # its masks do not reach the scores
                trial.mc = None

    def _predict(self, trials: list[Trial], stop: int, title: str) -> None:
        start = min([len(trial.logits) for trial in trials] or [len(self.plain)])
        for number in self._progress(title, range(start, stop)):
            batch = self.batches[number]
            inputs = self._moved(batch.inputs)
            output, outputs = tail.plain_pass(self.model, inputs, {name for trial in trials for name in trial.known})
            if number == len(self.plain):
                self._add_plain(batch, output)
            for trial in trials:
                assert trial.mc is not None
                given = {name: outputs[name] for name in trial.known}
                scores = trial.mc.sample(inputs, given, first_example=batch.first)
                trial.logits.append(self.reader.logits(scores, self._indices[number]))

    def _add_plain(self, batch: Batch, output: object) -> None:
        indices, labels = self.reader.positions(batch, output)
        scores = scores_of(output)
        self.reader.check(scores)
        owners = batch.first + indices // scores.select(self.reader.class_axis, 0)[0].numel()
        self.plain.append(Samples(self.reader.logits(scores[None], indices), labels, owners))
        self._indices.append(indices)

    def _gap(self, trial: Trial, other: Trial) -> Gap:
        return self.samples(None, slice(len(trial.logits))).gap(trial.losses, other.losses)

    def _promising(self, trials: list[Trial]) -> list[Trial]:
        """Those that are not clearly worse than the best of all live candidates, the best first."""
        best = min((trial for trial in self.trials if trial.mc), key=lambda trial: trial.nll)
        near = [trial for trial in trials if trial.mc and self._gap(trial, best).plus(-2) <= _SAFE / 2]
        return sorted(near, key=lambda trial: trial.nll)

    def _affordable(self, ranked: list[Trial], examples: int, share: float = 1.0, must: bool = False) -> list[Trial]:
        """As many as that share of the allowance pays for, in order of rank.

        The first is taken at any price, but with `must` only if it is clearly better than those that can be paid for.
        """
        left, taken = share * self._allowance, []
        for trial in ranked:
            price = examples * self.count * max(trial.share, 0.02)
            if price <= left:
                left -= price
                taken.append(trial)
        if ranked and ranked[0] not in taken and (not taken or (must and self._gap(ranked[0], taken[0]).plus(1) < 0)):
            return [ranked[0], *(trial for trial in taken if trial.share < 0.02)]
        return taken

    def _keep(self, trials: list[Trial]) -> list[Trial]:
        for trial in self.trials:
            if trial not in trials:
                trial.mc = None
        return trials

    def _choose(self, finalists: list[Trial]) -> Trial:
        """Of the safe ones within a standard error of the lowest NLL, the one whose entropy best finds errors."""
        part = slice(self.choosing)
        plain = self.samples(None, part)
        scaled = plain.losses(plain.best_temperature())
        risks = {trial: plain.gap(trial.losses, scaled).plus(2) for trial in finalists if trial.nll < math.inf}
        if not risks:
            raise ValueError("with dropout, the model's output is not finite")
        safe = [trial for trial in risks if risks[trial] <= _SAFE] or [min(risks, key=risks.__getitem__)]
        best = min(safe, key=lambda trial: trial.nll)
        near = sorted((trial for trial in safe if self._gap(trial, best).plus(-1) <= 0), key=lambda trial: trial.nll)
        return max(near, key=lambda trial: self.samples(trial, part).figures(trial.temperature).auroc)

    def _examples(self, start: int, stop: int) -> int:
        return sum(len(batch.labels) for batch in self.batches[start:stop])

    def example(self, batch: int) -> Inputs:
        return self._moved(_tree.tree_map(lambda x: x[:1] if isinstance(x, Tensor) else x, self.batches[batch].inputs))

    def _moved(self, inputs: Inputs) -> Inputs:
        return _tree.tree_map(lambda x: x.to(self._device) if isinstance(x, Tensor) else x, inputs)

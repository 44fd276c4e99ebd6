"""`structdrop study`: train every method's networks, choose each rate, and measure."""

import argparse
import functools

from ..._keys.key import SEEDS
from .._errors import CommandError, DivergedError, say, warn
from .._presets import COMMON_RATE, KINDS, MAX_ENSEMBLE
from ..report import _publish
from ..report._measures import Measures
from ..report._summary import summary
from ..storage import _folders, _formats, _locks
from ..storage._folders import NETWORKS
from ..storage._results import Results, Settings
from ..training import _checkpoint, _devices, _outputs
from ..training._network import Network
from . import _options


def run(args: argparse.Namespace) -> None:
    study = _Study(args)
    settings = {**study.settings, **study.data.settings("train", "validation", "test", "unfamiliar")}
    networks = [*study.sampled.values(), *study.ensemble]
    _folders.check(args.out, "study", settings)
    for network in networks:  # `structdrop train` may have made some
        _folders.check(network.folder, "train", network.settings())
    _folders.claim(args.out, "study", settings)
    print(study.data.describe(), flush=True)
    say(f"The study has {len(networks)} networks, in {args.out / NETWORKS}")
    _locks.share({network.folder: functools.partial(study.finish, network) for network in networks})
    results: Results = {"settings": study.settings, "data": study.data.summary()}
    results.update(study.measure())
    print(summary(results))
    _publish.publish(args.out, results)


class _Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.ranks = _devices.alone("study", args.device)
        preset, recipe, self.data = _options.training(args, self.ranks)
        self.grid = sorted(set(args.p or preset.grid))
        self.seed, self.tune, self.shift = args.seed, args.tune, args.shift
        self.sampling = _outputs.Sampling(args.samples, args.seed, args.precision)
        self.sets = _options.measured(self.data, args)
        self.settings: Settings = {
            **recipe.settings(),
            "p": self.grid,
            "samples": args.samples,
            "ensemble_size": args.ensemble_size,
            "seed": self.seed,
            **_options.precision(args),
        }

        def network(name: str, dropout: str | None, p: float, seed: int) -> Network:
            return Network(args.out / NETWORKS / name, self.data, recipe, dropout, p, seed)

        rates = sorted({*self.grid, COMMON_RATE})
        self.sampled = {(kind, p): network(f"{kind}-{p}", kind, p, self.seed) for kind in KINDS for p in rates}
        self.ensemble = [
            network(f"deterministic-{index + 1}", None, 0.0, (MAX_ENSEMBLE * self.seed + index) % SEEDS)
            for index in range(args.ensemble_size)
        ]
        self.diverged: set[Network] = set()

    def finish(self, network: Network) -> None:
        """The caller holds its lock. Only the search can do without a network, so only its rates may diverge."""
        try:
            self._train_and_predict(network)
        except DivergedError:
            if network in self.ensemble or network.job.architecture.p == COMMON_RATE:
                raise
            warn(f"{network.folder.name} diverged, and is left out of the search for p")
            self.diverged.add(network)

    def _train_and_predict(self, network: Network) -> None:
        """Does whatever is left to do."""
        _folders.record(network.folder, "train", network.settings())
        network.train(self.ranks)
        checkpoint, path = _checkpoint.load(network.path), network.folder / _outputs.FILE_NAME
        # A network's folder may have been copied from a study with other test data.
        origin = {name: value for name, value in self.settings.items() if name in self.sampling._fields}
        origin |= {"checkpoint": _formats.digest(network.path)}
        origin |= self.data.fingerprints("test", "unfamiliar") | ({"shift": True} if self.shift else {})
        if not path.exists() or _outputs.FORMAT.load(path).get("origin") != origin:
            title = network.folder.name
            say(f"{title}: predicting with the weights of epoch {checkpoint.epoch}")
            outputs = _outputs.compute(checkpoint, self.sets, self.ranks.device, self.sampling, title)
            _outputs.FORMAT.save(path, {"origin": origin, **outputs})

    def measure(self) -> Results:
        """Holds the samples of one network at a time."""
        measures = Measures(self.data.validation.labels, self.data.test.labels, self.data.test_groups())
        members = [_outputs.load(network.folder) for network in self.ensemble]
        measures.add_one_pass("deterministic", members[0])
        if self.tune:
            checkpoint, device = _checkpoint.load(self.ensemble[0].path), self.ranks.device
            tuning, means = _outputs.tuned(checkpoint, self.sets, device, self.sampling)
            measures.add_tuned(tuning, means)
            measures.results["settings"] = {**self.settings, "tuned": tuning.winner.name}
        for kind in KINDS:
            rates = [p for p in self.grid if self.sampled[kind, p] not in self.diverged]
            if not rates:
                raise CommandError(
                    f"{kind} dropout diverged at every rate in --p; "
                    f"copy {NETWORKS}/ into another --out, and try lower rates"
                )
            p = measures.add_search(kind, {p: _outputs.load(self.sampled[kind, p].folder)["means"] for p in rates})
            measures.add_samples(kind, p, _outputs.load(self.sampled[kind, p].folder))
            measures.add_agreement(kind, COMMON_RATE, _outputs.load(self.sampled[kind, COMMON_RATE].folder)["members"])
        measures.add_ensemble(members)
        if self.diverged:
            measures.results["diverged"] = sorted(network.folder.name for network in self.diverged)
        return measures.results

"""`structdrop train`."""

import argparse
import contextlib

from .._errors import CommandError
from ..storage import _folders
from ..training import _checkpoint, _devices
from ..training._network import Network
from . import _options


def run(args: argparse.Namespace) -> None:
    dropout = None if args.dropout == "none" else args.dropout
    if dropout is None and args.p:
        raise CommandError("--p has no meaning with --dropout none")
    with _devices.together(args.device) as ranks, contextlib.ExitStack() as held:
        preset, recipe, data = _options.training(args, ranks)
        p = 0.0 if dropout is None else args.p or preset.rates[dropout]
        network = Network(args.out, data, recipe, dropout, p, args.seed)
        settings = network.settings()
        if not ranks.agree(settings):
            raise CommandError("the ranks have different flags or data")
        ranks.lead(lambda: held.enter_context(_folders.hold(args.out, "train", settings)))
        if ranks.rank == 0:
            print(network.data.describe(), flush=True)
        network.train(ranks)
        if ranks.rank == 0:
            print(f"Kept epoch {_checkpoint.load(network.path).epoch} of {settings['epochs']}: {network.path}")

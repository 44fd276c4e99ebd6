"""`tune`: from a trained model and held-out data to a `MonteCarlo`."""

import copy
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..._keys import check_choice, check_int
from ..._keys.key import SEEDS
from ..._tree import Tree
from ..._warn import warn
from ...metrics._inputs import check_ignore_index
from ...nn._checks import check_model
from ...nn._modes import eval_mode
from .._dataset.batches import Selector
from .._monte_carlo import MonteCarlo
from .._predictor import unwrap
from .._reduce.tasks import Task
from . import data, places
from .result import Row, Tuning
from .search import Search, Trial

_ENOUGH_ERRORS = 5


def tune(
    model: nn.Module,
    loader: Iterable[object],
    *,
    samples: int = 16,
    seed: int = 0,
    task: str = "classification",
    class_axis: int | None = None,
    outputs: str | None = None,
    inputs: Selector = None,
    labels: Selector = None,
    ignore_index: int | None = -100,
    progress: bool = True,
) -> Tuning:
    """Choose the kind, place and rate of dropout, and a temperature, for a trained model, which is left as it was.

    One random half of the examples chooses, by NLL, and the other is reported on; then the winner's temperature is
    fitted again on both. The result's `predictor` is a ready `MonteCarlo`, and printing the result shows every
    candidate beside the plain and the temperature-scaled model.

    The result also has `code`, the line that rebuilds the winner, and `helps`, whether its NLL is below temperature
    scaling's by two standard errors and by 0.001. Segmentation is scored on about 65,000 random pixels, at the output's
    size.

    Args:
        model: a classifier of examples, pixels or tokens; one channel is the logit or probability of class 1. Of
            several outputs, "logits", "out" or the first counts, and the predictor gives None for the others.
        loader: batches of labelled examples that the model was not trained on. They are all held in memory.
        samples: how many stratified samples each candidate draws.
        seed: fixes the halves and the masks.
        task, class_axis, outputs: what the model returns, as for `MonteCarlo`: "classification" or "segmentation".
        inputs: where the model's input is in a batch, as for `MonteCarlo.predict`.
        labels: where the labels are: an index, a key or a function. By default the other item, or a usual key.
        ignore_index: a label whose pixels or examples are left out.
        progress: show a progress bar.
    """
    from tqdm.auto import tqdm  # it looks for a notebook on import

    check_model(model)
    check_choice("task", task, ("classification", "segmentation"))
    samples, seed = check_int("samples", samples, 2, 1024), check_int("seed", seed, 0, SEEDS - 1)
    Task(task, None if class_axis is None else check_int("class_axis", class_axis, -8, 8), outputs)
    ignore_index, model = check_ignore_index(ignore_index), _copy(unwrap(model))
    choose, report = data.split(loader, model, inputs, labels, seed)
    head = data.head_of(model, choose[0].inputs, Task(task, class_axis, outputs))
    reader = data.Reader(
        head.class_axis, head.outputs, ignore_index, sum(len(batch.labels) for batch in choose + report)
    )

    def bar(title: str, batches: range) -> Iterable[int]:
        return tqdm(batches, f"tune: {title}", unit="batch", leave=False, disable=not (progress and batches))

    with torch.no_grad(), eval_mode(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each candidate would repeat what the winner says when it is called
        search = Search(model, choose + report, len(choose), reader, samples, seed, bar)
        winner, finalists = search.run()
        tasks = data.task_for(places.run(model, search.example(0)), head.task)

    plain = search.samples(None, slice(search.choosing))
    if (errors := int((plain.logits[0].argmax(1) != plain.labels).sum())) < _ENOUGH_ERRORS:
        warn(
            f"the model is wrong on only {errors} of the {len(plain.labels)} labels that tune chooses on, so its "
            "choice is a guess; give it more data, unseen in training"
        )
    whole = slice(None)  # half the data has only half the errors to fit a temperature on
    refitted = search.samples(winner, whole).best_temperature(search.samples(None, whole).best_temperature())
    options: Tree = {"samples": samples, "seed": seed, "stratified": True, "temperature": refitted}
    given = (("task", tasks, "classification"), ("class_axis", class_axis, None), ("outputs", outputs, None))
    options |= {name: value for name, value, default in given if value != default}
    options |= {"functional": False} if search.has_functional and not winner.dropout.functional else {}
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    code = f"sd.MonteCarlo({winner.dropout.code(model)}, {arguments})"

    held_out, temperature = slice(search.choosing, None), plain.best_temperature()
    rows = {trial: _row(search, trial, held_out, temperature) for trial in finalists}
    dropped = [trial for trial in search.trials if trial not in rows and trial.nll < torch.inf]
    return Tuning(
        MonteCarlo(winner.dropout.apply(model), **options),
        code,
        _row(search, None, held_out, temperature, plain=True),
        _row(search, None, held_out, temperature),
        rows[winner],
        tuple(rows.values()),
        tuple(_row(search, trial, slice(len(trial.logits)), None) for trial in dropped),
    )


def _row(search: Search, trial: Trial | None, part: slice, scaled: float | None, plain: bool = False) -> Row:
    """`scaled` is temperature scaling's temperature, or None to fit it on this part."""
    baseline, samples = search.samples(None, part), search.samples(trial, part)
    scaled = scaled or baseline.best_temperature()
    if trial is None:
        name, dropout, temperature, cost = ("plain", None, 1.0, 1.0) if plain else ("temperature", None, scaled, 1.0)
    else:
        name, dropout, temperature = str(trial.dropout), trial.dropout, trial.temperature
        cost = 1 + (search.count - 1) * trial.share
    gain = baseline.gap(baseline.losses(scaled), samples.losses(temperature))
    return Row(name, dropout, temperature, cost, gain.value, gain.error, *samples.figures(temperature))


def _copy(model: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses an attribute that was computed with gradients, as under `weight_norm`."""
    values = [value for module in model.modules() for value in vars(module).values()]
    return copy.deepcopy(model, {id(x): x.detach().clone() for x in values if isinstance(x, Tensor) and x.grad_fn})

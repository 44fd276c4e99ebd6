"""DistilBERT, with attention's dropout, against a loop in training mode. At full size it downloads the weights."""

import copy
from collections.abc import Callable

import torch
import transformers as hf
from torch import Tensor

import structdrop_fast as sd

from .race import Race
from .report import OURS

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES, REPEATS = 30, 10
# Mixed feelings, on which the samples disagree.
SENTENCES = [
    "The cast tries hard, and now and then it almost works.",
    "It is long, odd, and not quite like anything else.",
    "I cannot say that I disliked it.",
    "A film about two brothers and a boat.",
]


def _mutual_information(logits: Tensor) -> Tensor:
    probabilities = logits.softmax(-1)
    return torch.special.entr(probabilities.mean(0)).sum(-1) - torch.special.entr(probabilities).sum(-1).mean(0)


@torch.no_grad()
def test_distilbert(run: Callable, record: Callable, tiny: bool) -> None:
    if tiny:
        model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig(dim=24, n_layers=2, hidden_dim=24))
        batch = {"input_ids": torch.randint(99, (4, 9)), "attention_mask": torch.ones(4, 9, dtype=torch.int64)}
    else:
        model = hf.AutoModelForSequenceClassification.from_pretrained(NAME)
        batch = dict(hf.AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt"))
    mc, trained = sd.MonteCarlo(model, SAMPLES), copy.deepcopy(model).train()
    tiled = {name: x.repeat(SAMPLES, 1) for name, x in batch.items()}
    contenders = {
        OURS: lambda: mc(**batch).logits.mutual_information,
        "loop": lambda: _mutual_information(torch.stack([trained(**batch).logits for _ in range(SAMPLES)])),
        "one batch": lambda: _mutual_information(trained(**tiled).logits.unflatten(0, (SAMPLES, -1))),
    }
    race = Race(f"DistilBERT, {SAMPLES} samples of {tuple(batch['input_ids'].shape)} tokens", contenders)
    run(race, 5)
    assert "opaque:" not in mc.explain(**batch)

    modules_only = sd.MonteCarlo(model, SAMPLES, functional=False)
    calls = {OURS: contenders[OURS], "loop": contenders["loop"]}
    calls["functional=False"] = lambda: modules_only(**batch).logits.mutual_information
    found = {name: torch.stack([call() for _ in range(REPEATS)]) for name, call in calls.items()}
    errors = {name: values.std(0) / REPEATS**0.5 for name, values in found.items()}
    for name, values in found.items():
        each = ", ".join(f"{mean:.3f} ± {error:.3f}" for mean, error in zip(values.mean(0), errors[name], strict=True))
        race.row.notes.append(f"mutual information of each sentence, {name}: {each}")
    record(race.row)
    assert ((found[OURS] - found["loop"]).mean(0).abs() < 4 * errors[OURS].hypot(errors["loop"])).all()

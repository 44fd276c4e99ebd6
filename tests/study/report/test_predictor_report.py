"""`sd.report`: its figures against the metrics, for each kind of model, and the user's text on its page."""

import base64
import html
import io
import json
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import structdrop_fast as sd

ODD = '<script>"{{ 7 * 7 }}$\\bad{$&\udce9'


def report(predictor, batches, **options):
    page = sd.report(predictor, batches, progress=False, **options)
    json.dumps(page.results, allow_nan=False)
    return page


def figure(page, method, measure):
    return next(row[measure]["value"] for row in page.results["methods"] if row["method"] == method)


def pictures(page):
    return [Image.open(io.BytesIO(base64.b64decode(x))) for x in re.findall('base64,([^"]*)', page.html)]


@torch.no_grad()
def test_a_classifier(tmp_path):
    model, x = nn.Sequential(nn.Flatten(), sd.Dropout(0.05), nn.Linear(12, 3)).eval(), 30 * torch.randn(2001, 3, 2, 2)
    y = torch.distributions.Categorical(logits=model(x) / 3).sample()
    x[2000], mc = torch.nan, sd.MonteCarlo(model, 4, seed=0)
    page = report(mc, DataLoader(TensorDataset(x, y), 500), classes=[ODD, "b", "c"], title=ODD)
    ours, y = mc(x[:2000]), y[:2000]
    assert figure(page, "samples", "nll") == pytest.approx(sd.metrics.nll(ours, y))
    assert figure(page, "plain", "ece") == pytest.approx(sd.metrics.ece(model(x[:2000]).softmax(1), y))
    assert page.results["methods"][1]["temperature"] == pytest.approx(3, rel=0.1)
    assert page.results["referral"][2]["coverage"] == pytest.approx(sd.Referral.fit(ours, y).coverage)
    covered = sum(row["coverage"] * row["count"] for row in page.results["sets"][2]["classes"])
    assert covered / 2000 == pytest.approx(0.9, abs=0.01)
    assert "loses to\ntemperature scaling" in page.html
    assert "not finite for 1 of" in page.html
    assert list(map(int, re.findall(r"<figcaption><b>(\d+)", page.html))) == [2000, *ours.entropy.topk(11).indices]
    assert [picture.size for picture in pictures(page)] == [(2, 2)] * 12
    assert "<script" not in page.html
    assert "<h1>&lt;script&gt;&#34;{{ 7 * 7 }}" in page.html
    page.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_bytes() == page.html.encode()
    framed = re.fullmatch('<iframe sandbox [^>]* srcdoc="([^"<>]*)"></iframe>', page._repr_html_())
    assert html.unescape(framed[1]).replace('<base href="about:srcdoc">', "") == page.html
    assert "temperature" in repr(page)


def test_a_module_an_ensemble_and_groups():
    models, x, y = [nn.Linear(4, 2), nn.Linear(4, 2)], torch.randn(10, 4).repeat(30, 1), torch.arange(300) % 2
    alone, grouped = (report(models[0], [(x, y)], groups=groups) for groups in (None, torch.arange(300) % 10))
    assert [row["method"] for row in alone.results["methods"]] == ["plain", "temperature"]
    errors = [page.results["methods"][0]["nll"]["standard_error"] for page in (alone, grouped)]
    assert errors[1] / errors[0] == pytest.approx(30**0.5, rel=0.2)
    assert sum(item["groups"] for item in grouped.results["methods"][0]["reliability"]) == 10
    ensemble = sd.DeepEnsemble(models)
    assert figure(report(ensemble, [(x, y)]), "ensemble", "nll") == pytest.approx(sd.metrics.nll(ensemble(x), y))
    with pytest.raises(ValueError, match="no labels in the batch"):
        report(ensemble, [x])
    with pytest.raises(ValueError, match="at least 2 examples"):
        report(ensemble, [(x[:1], y[:1])])


@pytest.mark.parametrize(("classes", "options"), [(3, {}), (3, {"tile": 4}), (1, {}), (2, {})])
def test_scans(classes, options):
    task = "segmentation" if classes == 3 else "multilabel"
    model = nn.Sequential(nn.Conv3d(1, 4, 1), sd.Dropout3d(0.2), nn.Conv3d(4, classes, 1))
    mc, x = sd.MonteCarlo(model, 3, seed=0, masks="shared", task=task), torch.randn(3, 1, 6, 5, 4)
    y = torch.randint(max(2, classes), (3, 2 if classes == 2 else 1, 6, 5, 4)).float()
    page = report(mc, [{"image": x[:2], "label": y[:2]}, {"image": x[2:], "label": y[2:]}], **options)
    assert figure(page, "samples", "brier") == pytest.approx(sd.metrics.brier(mc(x), y))
    assert [picture.size for picture in pictures(page)] == [(5, 6)] * 12


class Tagger(nn.Sequential):
    def forward(self, input_ids, attention_mask):
        return {"hidden": input_ids.float(), "logits": super().forward(input_ids)}


def test_tokens():
    class Tokenizer:
        def decode(self, ids, skip_special_tokens=False):
            return " ".join(["[PAD]", "<b>", "word"][number] for number in ids)

    ids = [torch.tensor([[1, 2, 0], [2, 1, 1]]), torch.tensor([[2, 2]])]
    batches = [{"input_ids": x, "attention_mask": x.sign(), "labels": x} for x in ids]
    mc = sd.MonteCarlo(Tagger(nn.Embedding(3, 3), sd.Dropout(0.2)), 3, seed=0, task={"logits": "classification"})
    page = report(mc, batches, tokenizer=Tokenizer())
    assert figure(page, "samples", "nll") == pytest.approx(sd.metrics.nll(mc.predict(batches)["logits"], ids))
    assert (page.html.count(">&lt;b&gt;</span>"), page.html.count("[PAD]")) == (3, 0)


@torch.no_grad()
def test_a_regression():
    model, x = nn.Sequential(sd.Dropout(0.01), nn.Linear(4, 2)).eval(), torch.randn(2000, 4)
    y = model(x) + torch.randn(2000, 2) * torch.tensor([1.0, 7.0])
    page = report(sd.MonteCarlo(model, 4, seed=0, task="regression"), [(x, y, [ODD] * 2000)])
    for row in page.results["intervals"]:
        assert row["rmse"] == pytest.approx(5, rel=0.05)
        assert row["covered"] == pytest.approx(row["levels"], abs=0.02)
    assert page.html.count("<blockquote dir=auto>&lt;script&gt;") == 12


def test_importing_the_package_draws_nothing():
    code = "import sys, structdrop_fast; assert not {'matplotlib', 'PIL', 'tifffile'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_windows_get_every_input():
    class Prompted(nn.Conv2d):
        def forward(self, x, prompt=0):
            return super().forward(x + prompt)

    model, (x, prompt), y = Prompted(1, 2, 1), torch.randn(2, 2, 1, 6, 6), torch.randint(2, (2, 6, 6))
    page = report(model, [{"image": x, "prompt": prompt, "label": y}], tile=4)
    assert figure(page, "plain", "nll") == pytest.approx(sd.metrics.nll(model(x, prompt).softmax(1), y))

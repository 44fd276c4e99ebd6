"""Writes one small file of each stored format with the package that Python imports. README.md says how to run it."""

import argparse
import contextlib
import copy
import json
import os
import tarfile
import tempfile
import zipfile
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import numpy as np
import timm.layers
import torch
import torchvision.ops
from released_support import READERS, Classifier, Functions, read, results, save_images, structdrop
from released_surface import surface
from torch import nn

import structdrop_fast as sd

KINDS = ("element", "channel", "block", "layer")
# The one plain residual block among torch's classes and ours.
Residual = type(sd.models.preact_resnet(18, 2, dropout=None, width=1).stage1.block1)


def save(value, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def with_statistics(model):
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.add_(torch.rand_like(buffer) * 0.2)
    return model


def network(dims):
    """A stem, a residual block, one that downsamples, and a transposed convolution; and an input."""
    conv, norm, up = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "BatchNorm", "ConvTranspose"))

    def branch(stride):
        first, last = conv(4, 4, 3, stride, 1), conv(4, 4, 3, padding=1, groups=2, padding_mode="replicate")
        return nn.Sequential(first, norm(4), nn.ReLU(), last)

    layers = OrderedDict(stem=conv(2, 4, 1), block=Residual(branch(1)))
    layers |= OrderedDict(down=Residual(branch(2), shortcut=conv(4, 4, 1, 2)), up=up(4, 3, 2))
    return with_statistics(nn.Sequential(layers)), torch.randn(3, 2, *(6, 5, 4)[:dims])


def models():
    """Pairs of a model and its input. Without weights, an output is 0 just where a mask drops."""
    for dims in (1, 2, 3):
        for kind in KINDS:
            model, x = network(dims)
            yield f"add-{kind}-{dims}d", sd.add_dropout(model, kind, (0.3, 0.5), block_size=2).train(dims != 2), x
    model, x = network(2)
    yield "add-layer-in-training-only", sd.add_dropout(model, "layer", 0.5, where="down.*"), x
    model, x = network(3)
    yield "add-before-and-after", sd.add_dropout(sd.add_dropout(model, "channel", 0.3), "layer", 0.4), x

    ops, others = torchvision.ops, timm.layers
    foreign = {
        "torch-1d": (1, [nn.Dropout(0.2, inplace=True), nn.Dropout1d(0.3), nn.Dropout2d(0.25)]),
        "torch-2d": (2, [nn.Dropout2d(0.3)]),
        "torch-3d": (3, [nn.Dropout3d(0.3)]),
        "torchvision-2d": (2, [ops.DropBlock2d(0.3, 3), ops.StochasticDepth(0.3, "row")]),
        "torchvision-3d": (3, [ops.DropBlock3d(0.3, 3), ops.StochasticDepth(0.2, "batch")]),
        "timm": (2, [others.DropBlock2d(0.2, 3), others.DropPath(0.3)]),
        "timm-gamma-scale": (2, [others.DropBlock2d(0.1, 3, gamma_scale=2.0, couple_channels=False)]),
        "timm-unscaled": (2, [others.DropBlock2d(0.2, 3, scale_by_keep=False), others.DropPath(0.3, False)]),
    }
    for name, (dims, layers) in foreign.items():
        yield f"convert-{name}", sd.convert(nn.Sequential(*layers)), torch.ones(3, 3, *(6, 5, 4)[:dims])
    model = sd.convert(nn.Sequential(ops.DropBlock2d(0.3, 3)), normalize="batch")
    yield "convert-normalize-batch", model, torch.ones(3, 3, 6, 5)

    twice = sd.Dropout(0.2)
    model = nn.Sequential(
        twice,
        sd.DropBlock2d(0.3, 2, exact_rate=True, couple_channels=True),
        sd.DropConv2d(3, 3, 3, padding=1, dropout=sd.DropChannel2d(0.3)),
        sd.DropLayer(nn.Conv2d(3, 3, 1), 0.4, mode="batch"),
        sd.DropLayer(nn.Conv2d(3, 2, 1), 0.4, shortcut=nn.Conv2d(3, 2, 1), sample_at_test=False),
        twice,
    )
    yield "layers", model, torch.randn(3, 3, 6, 5)

    model = sd.models.preact_resnet(18, 3, width=2)
    for _ in range(30):  # without statistics of its own, so narrow a network gives every input the same output
        model(torch.randn(32, 3, 8, 8))
    weights, x = model.state_dict(), torch.randn(3, 3, 8, 8)
    for kind in (*KINDS, None):
        model = sd.models.preact_resnet(18, 3, dropout=kind, p=0.3, width=2)
        model.load_state_dict(weights)
        yield f"preact-{kind}".lower(), model, x


class Heads(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        y = self.model(x)
        return {"map": y, "more": (y.mean((2, 3)), [y.amax(1)], None)}


class Keyed(nn.Module):
    def forward(self, x):
        x = sd.functional.drop_block2d(x, 0.2, 2, key=sd.Key(5, site=1, sample=2, stratified=True, samples=4))
        return sd.functional.dropout(x, 0.3, inplace=True, key=sd.Key(5, call=1, masks="shared"))


def write_predictors():
    model, x = network(2)
    members = [copy.deepcopy(model), network(2)[0]]
    sd.add_dropout(model, "channel", 0.3)
    more = {"chunk_size": 3, "memory_budget": 2**20, "cuda_graphs": False, "extra_layers": [nn.AlphaDropout]}
    extended = nn.Sequential(model, nn.AlphaDropout(0.0))  # at any other rate, no seed would fix its samples
    predictors = {
        "classification": sd.MonteCarlo(model, seed=1),
        "stratified": sd.MonteCarlo(model, 5, seed=2, masks="shared", stratified=True, task="regression"),
        "tolerance": sd.MonteCarlo(extended, 24, seed=3, task="multilabel", tolerance=0.021, **more),
        "ensemble": sd.DeepEnsemble(members, task="segmentation"),
    }
    Path("predictions").mkdir()
    for name, predictor in predictors.items():
        save(predictor(x), f"predictions/{name}.pt")  # so the predictor has been used when it is pickled
        save((predictor, x), f"predictors/{name}.pt")
        predictor.predict(x.split(2), directory=f"predictions/{name}", progress=False)
    heads = sd.MonteCarlo(Heads(model), 3, seed=4, task={"map": "segmentation", "more": "regression"})
    heads.predict(x.split(2), directory="predictions/nested", progress=False)


def write_functional():
    """Predictors of models with dropout functions, which they sample or leave off."""
    x = torch.randn(3, 5, 8)
    encoder = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True), nn.Linear(8, 3))
    for name, model, options in (("functions", Functions(), {}), ("encoder", encoder, {"class_axis": -1})):
        for state, more in {"on": {"functional": True}, "off": {}}.items():
            save((sd.MonteCarlo(model, 6, seed=8, **options, **more), x), f"predictors/{name}-{state}.pt")
    stratified = sd.MonteCarlo(encoder, 6, seed=9, stratified=True, functional=True, task="regression")
    save((stratified, x), "predictors/encoder-stratified.pt")
    save((nn.Sequential(nn.Dropout(0.1), Functions(attention=False)), x), "sites/functions.pt")


def write_options():
    """Predictors with options about their outputs, one from `tune`, and the maps of `tiled`."""
    model, x = network(2)
    members = [nn.Sequential(each, nn.Softmax(1)) for each in (copy.deepcopy(model), network(2)[0])]
    sd.add_dropout(model, "channel", 0.3)
    options = {"outputs": "probabilities", "temperature": 1.5}
    save((sd.MonteCarlo(nn.Sequential(model, nn.Softmax(1)), 5, seed=5, **options), x), "predictors/probabilities.pt")
    save((sd.DeepEnsemble(members, **options), x), "predictors/ensemble-probabilities.pt")

    images, classifier = torch.randn(40, 3, 8, 8), Classifier().eval()
    tuning = sd.tune(classifier, [(images, classifier(images).argmax(1))], samples=4, progress=False)
    save((tuning.predictor, images[:3]), "predictors/tuned.pt")

    net = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), sd.Dropout2d(0.3), nn.Conv2d(4, 3, 1))
    segmenter = sd.MonteCarlo(net, 4, seed=6, task="segmentation")
    segmenter.tiled(torch.randn(2, 2, 9, 7), 4, directory="predictions/tiled", progress=False)


def write_conformal():
    for name, space in {"examples": (), "pixels": (3, 2)}.items():
        probs, labels = torch.randn(30, 4, *space).softmax(1), torch.randint(4, (30, *space))
        for method in ("lac", "aps"):
            fit = sd.Conformal.fit(probs, labels, 0.8, method)
            save((fit, probs[:8]), f"conformal/{name}-{method}/pickle.pt")
            Path(f"conformal/{name}-{method}/state.json").write_text(json.dumps(fit.state_dict()))


def save_program(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of source files
    Path(path).parent.mkdir(exist_ok=True)
    torch.export.save(program, path)


def write_programs():
    model, x = network(2)
    model = sd.add_dropout(sd.add_dropout(model, "block", 0.3, block_size=2), "layer", 0.3)
    for name, module in {"training": model, "keyed": nn.Sequential(Keyed())}.items():
        save_program(torch.export.export(module, (x,)), f"programs/{name}.pt2")
    head = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(60, 3))
    save_program(sd.MonteCarlo(head, 3, seed=1).export(x), "exports/seeded.pt2")


def write_states():
    model = nn.Sequential(sd.Dropout(0.4), sd.DropBlock2d(0.1, 3))
    scheduler = sd.DropoutScheduler(model, 5)
    scheduler.step()
    scheduler.step()
    save(scheduler.state_dict(), "schedulers/state.pt")
    save((model, scheduler), "schedulers/pickle.pt")

    members, labels = torch.randn(3, 20, 4).softmax(2), torch.randint(4, (20,))
    scores, ensemble = sd.metrics.Scores, sd.metrics.EnsembleScores
    accumulators = {
        "scores": (scores, {"bins": 5, "positive_class": 1, "ignore_index": 3, "keep_examples": True}),
        "classification": (ensemble, {"bins": 5, "orders": 2, "ignore_index": 3}),
        "regression": (ensemble, {"task": "regression"}),
    }
    batches = [(members[0], labels), (members, labels), (members, torch.randn(20, 4))]
    for (name, (cls, options)), (values, targets) in zip(accumulators.items(), batches, strict=True):
        accumulator = cls(**options).update(values[..., :12, :], targets[:12])
        save(accumulator.state_dict(), f"scores/{name}/state.pt")
        save((accumulator, options, (values[..., 12:, :], targets[12:])), f"scores/{name}/pickle.pt")
        save(results(accumulator), f"values/{name}.pt")
    save(sd.Key(9, site=1, call=2, sample=3, first_example=4, masks="shared"), "values/key.pt")


def write_objects():
    for name, model, x in models():
        save((model, x), f"models/{name}.pt")
    write_predictors()
    write_programs()
    write_states()
    write_functional()
    write_options()
    write_conformal()
    paths = [path for kind in READERS for path in sorted(Path(kind).iterdir())]
    values = {path.as_posix(): read(path) for path in paths}
    for name, value in values.items():
        if name.startswith("models/") and "training-only" not in name:
            assert value["independent"].std(0).max() > 0.01, f"{name} would not show a change of its masks"
    save(values, "values.pt")
    return {"torch": torch.__version__.partition("+")[0], "objects": list(values)}


def run(command):
    assert structdrop(*command.split()) == 0, command


def interrupt(command, name, count=1):
    """Runs the command until it is about to write the file `name` once more than `count` times."""
    replace, written = Path.replace, []

    def counted(source, target):
        if Path(target).match(name):
            if len(written) == count:
                raise KeyboardInterrupt
            written.append(target)
        return replace(source, target)

    with mock.patch.object(Path, "replace", counted):
        assert structdrop(*command.split()) == 130, command


def write_settings(command, folder):
    """Keeps the settings.json of a command, and stops it there."""
    replace, kept = Path.replace, []

    def keep(source, target):
        kept.append(replace(source, target).read_bytes())
        raise KeyboardInterrupt

    with mock.patch.object(Path, "replace", keep):
        assert structdrop(*command.split(), "--out", folder) == 130, command
    Path(folder, "settings.json").write_bytes(kept[0])


def trained(path):
    """A `Classifier` that has learnt a little. At chance, its temperature would make every prediction uniform."""
    data, model = np.load(path), Classifier()
    images, optimiser = torch.from_numpy(data["images"]).permute(0, 3, 1, 2) / 255, torch.optim.Adam(model.parameters())
    for _ in range(250):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), torch.from_numpy(data["labels"])).backward()
        optimiser.step()
    return model


def write_runs():
    save_images("images.npz", 90)
    save_images("other.npz", 6)
    recipe = "--data images.npz --width 2 --epochs 4 --batch-size 12 --device cpu"
    commands = {
        "train": f"train {recipe} --dropout block",
        "study": f"study {recipe} --samples 5 --ensemble-size 2 --unfamiliar other.npz",
        "active": f"active {recipe} --samples 3 --initial-labels 24 --acquire 12 --final-labels 48 --repeats 1",
        "evaluate": "evaluate train --data images.npz --samples 5 --seed 2 --device cpu",
        "predict": "predict train other.npz --samples 5 --seed 2 --batch-size 4 --device cpu",
    }
    for name in ("train", "study", "active", "evaluate"):
        run(f"{commands[name]} --out {name}")
    run(f"{commands['active']} --out active --study study")
    run(f"{commands['predict']} --out predict.csv")
    interrupt(f"{commands['study']} --out study-half", "deterministic-1/state.pt", 3)
    interrupt(f"{commands['active']} --out active-half", "variation_ratio/48.json", 0)
    interrupt(f"{commands['predict']} --out predict-half.csv", "predict-half.csv", 0)

    torch.save(trained("images.npz").state_dict(), "weights.pt")
    own = "--model released_support:Classifier"
    run("tune train --data images.npz --samples 4 --device cpu --out tuned-train.pt")
    run(f"tune {own} --weights weights.pt --image-size 8 --data images.npz --samples 4 --device cpu --out tuned-own.pt")
    tuned = {"tuned-train": "", "tuned-own": f" {own}"}
    tuned = {name: f"predict {name}.pt other.npz --samples 5 --seed 2 --device cpu{m}" for name, m in tuned.items()}
    for name, command in tuned.items():
        run(f"{command} --out {name}.csv")

    save_images("many.npz", 12_600)
    presets = {}
    for preset in ("quick", "short", "svhn", "cifar10", "cifar100"):
        for name in ("study", "active", *KINDS):
            command = f"train --dropout {name}" if name in KINDS else name
            data = "many.npz" if name == "active" else "images.npz"
            presets[f"presets/{preset}-{name}"] = f"{command} --preset {preset} --data {data} --device cpu"
    for folder, command in presets.items():
        write_settings(command, folder)
    Path("many.npz").unlink()
    return {"commands": commands, "presets": presets, "tuned": tuned}


def contents(path):
    if not zipfile.is_zipfile(path):
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in archive.namelist()]


def pack(write, archive):
    """Packs what `write` leaves in an empty folder, and puts what it returns beside that as JSON."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        torch.manual_seed(0)
        write_json(write(), archive.with_suffix(".json"))
        sources = [Path(module.__file__).parents[1] for module in (sd, torch)]
        local = [str(path).encode() for path in (folder, Path(__file__).resolve().parent, *sources)]
        with tarfile.open(archive.with_suffix(".tar.xz"), "w:xz", preset=9) as tar:
            for path in sorted(filter(Path.is_file, Path().rglob("*"))):
                assert not any(text in content for content in contents(path) for text in local), f"{path} has a path"
                entry = tarfile.TarInfo(path.as_posix())  # with no owner and no time
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    tar.addfile(entry, file)


def write_json(sections, path):
    """One line for each entry of a section."""

    def lines(section):
        if isinstance(section, dict):
            return "{" + ",".join(f"\n  {json.dumps(k)}: {json.dumps(v)}" for k, v in section.items()) + "\n }"
        return json.dumps(section, indent=2).replace("\n]", "\n ]")

    path.write_text("{" + ",".join(f"\n {json.dumps(k)}: {lines(v)}" for k, v in sections.items()) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the release's checkout, from which the package must be imported")
    parser.add_argument("out", type=Path, help="a new folder, named for the release")
    args = parser.parse_args()
    assert Path(sd.__file__).resolve().parents[1] == args.source.resolve(), f"the package is from {sd.__file__}"
    out = args.out.resolve()
    out.mkdir()
    write_json(surface(), out / "surface.json")
    pack(write_objects, out / "objects")
    pack(write_runs, out / "runs")


if __name__ == "__main__":
    main()

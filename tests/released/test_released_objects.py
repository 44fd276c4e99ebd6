"""What a release stored from Python opens today, and gives the values that it gave then."""

import copy
import io
import shutil

import pytest
import torch
from released_support import RELEASES, assert_holds, read, read_json, read_model, unpickle

import structdrop_fast as sd

pytestmark = pytest.mark.filterwarnings("ignore:no stochastic layer")  # one model drops in training only


def cases(prefix=""):
    return [
        pytest.param(release, name, id=f"{release.name}/{name}")
        for release in RELEASES
        for name in read_json(release / "objects.json")["objects"]
        if name.startswith(prefix)
    ]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """For each release, its folder of files and their values."""
    folders = {release: tmp_path_factory.mktemp(release.name) for release in RELEASES}
    for release, folder in folders.items():
        shutil.unpack_archive(release / "objects.tar.xz", folder, filter="data")
    return {release: (folder, torch.load(folder / "values.pt")) for release, folder in folders.items()}


@pytest.fixture
def path(unpacked, release, name):
    return unpacked[release][0] / name


@pytest.fixture
def values(unpacked, release, name):
    return unpacked[release][1][name]


@pytest.mark.parametrize(("release", "name"), cases())
def test_it_gives_the_values_that_it_gave(release, name, path, values, request):
    if name.startswith("programs/") and torch.__version__ < read_json(release / "objects.json")["torch"]:
        pytest.skip("torch does not promise to read the programs of a later torch")
    if name == "predictors/tolerance.pt":  # its stored examples stopped too early; the next test has today's count
        request.getfixturevalue("stops_from_eight")
    assert_holds(read(path), values)


@pytest.mark.parametrize(("release", "name"), cases("predictors/tolerance"))
def test_a_stored_tolerance_sets_the_least_number_of_samples_too(path, values):
    predictor, x = unpickle(path)
    assert values["call"]["samples"].min() < predictor.samples < 3 / predictor.tolerance
    torch.testing.assert_close(predictor(x).mean, values["sample"].sigmoid().mean(0))


@pytest.mark.parametrize(("release", "name"), cases("models/"))
def test_a_model_drops_in_training(path):
    """Masks without a key are no part of the format. Nothing else in these models can make two passes differ."""
    model, x = unpickle(path)
    x = torch.cat([x] * 8).requires_grad_()
    outputs = [model.train()(x.clone()) for _ in range(4)]
    assert not all(torch.allclose(outputs[0], output, atol=1e-3) for output in outputs[1:])
    (gradient,) = torch.autograd.grad(torch.stack(outputs).square().sum(), x)
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize(("release", "name"), cases("models/add-"))
def test_a_model_can_be_copied_and_pickled_again(path, values):
    again = io.BytesIO()
    torch.save(copy.deepcopy(unpickle(path)), again)
    again.seek(0)
    assert_holds(read_model(again), values)


@pytest.mark.parametrize(("release", "name"), cases("models/add-"))
def test_adding_the_same_dropout_to_a_model_does_not_double_it(name, path, values):
    model, x = unpickle(path)
    for place, p in values["rates"].items():
        owner, _, child = place.rpartition(".")
        kind = type(model.get_submodule(place)).__name__
        kind = "element" if kind == "Dropout" else "block" if "Block" in kind else "channel"
        sd.add_dropout(model, "layer" if child == "output_dropout" else kind, p, where=owner, block_size=2)
    assert_holds(sd.MonteCarlo(model, 4, seed=7, task="regression").sample(x), values["independent"])


@pytest.mark.parametrize(("release", "name"), cases("models/preact-"))
def test_a_new_preact_resnet_takes_the_state_dict_and_gives_the_same_samples(path, values):
    old, x = unpickle(path)
    kind = path.stem.removeprefix("preact-")
    model = sd.models.preact_resnet(18, 3, dropout=None if kind == "none" else kind, p=0.3, width=2)
    model.load_state_dict(old.state_dict())
    assert_holds(sd.MonteCarlo(model, 4, seed=7, task="regression").sample(x), values["independent"])

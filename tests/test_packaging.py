"""The package as a user installs it."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE = """
import sys, warnings
import torch, structdrop_fast as sd
assert sd.__file__.startswith(sys.argv[1])
assert not {"sklearn", "torchvision", "timm"} & set(sys.modules)
warnings.simplefilter("always")
model = sd.models.preact_resnet(18, 3, width=8)
for _ in range(2):
    assert sd.MonteCarlo(model, 2)(torch.ones(1, 3, 8, 8)).variance.any()
print(sd.MonteCarlo(model, 2).explain(torch.ones(1, 3, 8, 8)))
"""


def build(kind, source, out, **environment):
    command = [sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "--outdir", out, source]
    subprocess.run(
        command, check=True, capture_output=True, env=os.environ | {"STRUCTDROP_BUILD_CUDA": "0"} | environment
    )
    (result,) = out.iterdir()
    return result


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return build("sdist", shutil.copytree(ROOT, folder / "source", ignore=ignored), folder / "out")


def install_and_use(sdist, folder, **environment):
    shutil.unpack_archive(sdist, folder / "source")
    wheel = build("wheel", next((folder / "source").iterdir()), folder / "wheel", **environment)
    assert "-py3-none-" in wheel.name
    zipfile.ZipFile(wheel).extractall(folder / "site")
    site = str(folder / "site")
    return subprocess.run([sys.executable, "-c", USE, site], cwd=site, check=True, capture_output=True, text=True)


def test_the_sdist_has_every_native_source_and_no_binary(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("csrc/*/*")} <= names
    assert not [name for name in names if name.endswith(".so")]


def test_a_wheel_from_the_sdist_runs_on_the_kernels(sdist, tmp_path):
    result = install_and_use(sdist, tmp_path)
    assert "backend: cpu" in result.stdout
    assert "slow reference" not in result.stderr


def test_without_a_compiler_it_installs_and_says_so_once(sdist, tmp_path):
    result = install_and_use(sdist, tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    assert "backend: reference" in result.stdout
    assert result.stderr.count("runs on the slow reference") == 1

"""Writes the card, the versions and the state of the backends to the file that is named."""

import importlib.metadata
import sys
from pathlib import Path

import torch

from structdrop_fast.study.commands import _info

from .results import write_json


def main(path: Path) -> None:
    installed = {}
    for name in ("torch", "triton", "torchvision", "baal", "torch-uncertainty"):
        try:
            installed[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            installed[name] = "missing"
    versions = installed | {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    cards = [str(torch.cuda.get_device_properties(index)) for index in range(torch.cuda.device_count())]
    write_json(path, {"cards": cards, "versions": versions, "report": _info.report()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))

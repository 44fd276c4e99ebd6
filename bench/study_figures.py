"""The figures of docs/calibration.md, and how far the deterministic networks' results differ between seeds.

Run `python -m bench.study_figures STUDY TEST.npz FOLDER` on a finished `structdrop study`. The file holds the test
images' `labels`, numbered as the study's classes are. The figures go into the folder.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import structdrop_fast as sd
from structdrop_fast.study import _figures, _outputs, _publish

FIGURES = ("reliability", "members")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("study", "test", "folder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    results = json.loads((args.study / _publish.RESULTS).read_text())
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in FIGURES:
        _figures.write_figure(results, name, args.folder / f"{name}.svg")

    labels = torch.from_numpy(np.load(args.test)["labels"])
    for network in sorted(args.study.glob("networks/deterministic-*")):
        probs = _outputs.load(network / _outputs.FILE_NAME).logits["test"].double().softmax(1)
        scores = sd.metrics.Scores().update(probs, labels)
        print(
            f"{network.name}: accuracy {scores.accuracy():.2%}, confidence {probs.amax(1).mean():.2%}, "
            f"NLL {scores.nll():.3f}, ECE {scores.ece():.2%}"
        )


if __name__ == "__main__":
    main()

"""The figures of docs/calibration.md, and the numbers there that a study's report lacks.

Run `python -m bench.study_figures STUDY TEST.npz FOLDER` on a finished `structdrop study`. The file holds the test
images' `labels`, numbered as the study's classes are. The figures go into the folder.
"""

import argparse
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

import structdrop_fast as sd
from structdrop_fast.study.report import _figures, _publish
from structdrop_fast.study.storage import _formats
from structdrop_fast.study.storage._results import Results
from structdrop_fast.study.training import _outputs

FIGURES = ("reliability", "members")


def noise_floor(probs: Tensor, draws: int = 200) -> float:
    """The mean ECE against labels drawn from these very probabilities."""
    labels = torch.multinomial(probs, draws, replacement=True, generator=torch.Generator().manual_seed(0))
    return sum(sd.metrics.ece(probs, drawn) for drawn in labels.T) / draws


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("study", "test", "folder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    results = cast(Results, _formats.load_json(args.study / _publish.RESULTS, "results"))
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in FIGURES:
        _figures.write_figure(results, name, args.folder / f"{name}.svg")

    labels = torch.from_numpy(np.load(args.test)["labels"])
    for network in sorted(args.study.glob("networks/*")):
        outputs = _outputs.load(network / _outputs.FILE_NAME)
        probs = outputs.logits["test"].double().softmax(1)
        scores = sd.metrics.Scores().update(probs, labels)
        print(
            f"{network.name}, one pass: accuracy {scores.accuracy():.2%}, confidence {probs.amax(1).mean():.2%}, "
            f"NLL {scores.nll():.3f}, ECE {scores.ece():.2%}"
        )
        if outputs.members is not None:
            kappas = [
                sd.metrics.interrater_agreement(five, labels) for five in outputs.members.split(5) if len(five) == 5
            ]
            print(f"  kappa of each five samples: {' '.join(f'{kappa:.3f}' for kappa in kappas)}")
            print(f"  ECE of their mean, were it perfectly calibrated: {noise_floor(outputs.means['test']):.2%}")


if __name__ == "__main__":
    main()

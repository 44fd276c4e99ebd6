"""What stratified masks and early stopping save, on trained networks and real images.

Run `python -m bench.fewer_samples TEST.npz CHECKPOINT...` with checkpoints of `structdrop train`. The file holds
`images` (uint8, NHWC) and `labels`, numbered as the checkpoints' classes are.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import structdrop_fast as sd
from structdrop_fast.study.training import _checkpoint

SAMPLES = 30
MOST_SAMPLES, TOLERANCES = 200, (None, 0.02, 0.05)


def variance_of_the_mean(model: nn.Module, x: Tensor, repeats: int, stratified: bool) -> float:
    """Over seeds, of the mean probabilities; summed over classes and averaged over images."""
    means = [sd.MonteCarlo(model, SAMPLES, seed=seed, stratified=stratified)(x).mean for seed in range(repeats)]
    return float(torch.stack(means).double().var(0).sum(1).mean())


def stratifying(name: str, model: nn.Module, x: Tensor, repeats: int) -> None:
    independent, stratified = (variance_of_the_mean(model, x, repeats, option) for option in (False, True))
    print(f"{name}: variance {independent:.2e}, stratified {stratified:.2e}, ratio {independent / stratified:.2f}")


def stopping(name: str, model: nn.Module, x: Tensor, labels: Tensor) -> None:
    for tolerance in TOLERANCES:
        mc = sd.MonteCarlo(model, MOST_SAMPLES, seed=0, tolerance=tolerance)
        prediction = mc.predict(x.split(100), progress=False)
        accuracy, nll, ece = (f(prediction.mean, labels) for f in (sd.metrics.accuracy, sd.metrics.nll, sd.metrics.ece))
        used = prediction.samples.double().mean()
        print(f"{name}, {tolerance=}: {used:.1f} samples, accuracy {accuracy:.1%}, NLL {nll:.3f}, ECE {ece:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--variance-images", type=int, default=200, help="0 leaves stratified masks out")
    parser.add_argument("--repeats", type=int, default=6, help="seeds for each variance")
    parser.add_argument("--stopping-images", type=int, default=1000, help="0 leaves early stopping out")
    args = parser.parse_args()
    with np.load(args.data) as arrays:
        pixels, labels = torch.from_numpy(arrays["images"]).movedim(3, 1), torch.from_numpy(arrays["labels"])
    for path in args.checkpoints:
        checkpoint = _checkpoint.load(path)
        name = f"{checkpoint.architecture.dropout}, p = {checkpoint.architecture.p}"
        model, x = checkpoint.model(), checkpoint.preprocess(pixels)
        if args.variance_images:
            stratifying(name, model, x[: args.variance_images], args.repeats)
        if args.stopping_images:
            stopping(name, model, x[: args.stopping_images], labels[: args.stopping_images])


if __name__ == "__main__":
    main()

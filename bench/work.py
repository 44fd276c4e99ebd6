"""Where a call's time goes on the CPU, layer by layer. Run `python -m bench.work [--fast] resnet50`."""

import collections
import ctypes
import math
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import structdrop_fast as sd
from structdrop_fast._kernels.cpu import algorithms, pipeline
from structdrop_fast._kernels.cpu.layer import Layer

from .field import FIELD, NETWORKS
from .race import Call


def layers(job: Call) -> list[tuple[Layer, float]]:
    """Each layer that the job runs, with its seconds."""
    rows: list[tuple[Layer, float, int]] = []
    token = pipeline.profile.set(rows)
    try:
        job()
    finally:
        pipeline.profile.reset(token)
    return [row[:2] for row in rows]


def products(layer: Layer) -> int:
    """The multiplications of its algorithm, if nothing is skipped."""
    if layer.attention:
        return 2 * layer.rows * layer.row_floats * layer.attention.key_count
    return 0 if layer.weight is None else layer.rows * math.prod(algorithms.tiling(layer)) * layer.out_channels


def traffic(layer: Layer) -> int:
    """The bytes of its operands and its result."""
    weights = math.prod(layer.taps) * layer.in_channels * layer.out_channels // layer.groups
    read = sum(math.prod(x.size) * x.channels for x in layer.inputs) + (layer.residual is not None) * layer.row_floats
    return 4 * (layer.rows * (read + layer.row_floats) + (layer.weight is not None) * weights)


def multiplier(folder: Path) -> Callable[[int], float]:
    """A function that does so many multiplications in registers, on torch's threads."""
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run(["c++", *flags, Path(__file__).with_name("peak.cpp"), "-o", folder / "peak.so"], check=True)
    multiply = ctypes.CDLL(str(folder / "peak.so")).multiply
    multiply.argtypes, multiply.restype = [ctypes.c_int64, ctypes.c_int], ctypes.c_float
    return lambda count: multiply(count, torch.get_num_threads())


def table(job: Call, peak: float) -> str:
    """Layers of one shape share a line. Each time is the least of three."""
    job()
    totals: dict[str, torch.Tensor] = collections.defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for (layer, first), *later in zip(*[layers(job) for _ in range(3)], strict=True):
        size, taps = ("x".join(map(str, sides)) for sides in (layer.size, layer.taps))
        name = f"{layer.kind.name.lower()} {taps}/{layer.stride[2]}, {layer.in_channels}>{layer.out_channels}, {size}"
        name += "" if layer.compute == "exact" else f", {layer.compute}"
        totals[name] += torch.tensor([min(first, *[row[1] for row in later]), products(layer), traffic(layer)])
    lines = [f"{'layer':50}{'ms':>8}{'GFLOP':>8}{'MB':>8}{'of peak':>9}"]
    for name, total in {**totals, "all layers": torch.stack(list(totals.values())).sum(0)}.items():
        seconds, done, moved = total.tolist()
        share = done / max(seconds, 1e-9) / peak
        lines.append(f"{name:50}{1e3 * seconds:8.1f}{2e-9 * done:8.2f}{1e-6 * moved:8.0f}{share:9.0%}")
    return "\n".join([*lines, f"the whole call takes {1e3 * min(timeit.repeat(job, number=1, repeat=3)):.0f} ms"])


def _job(name: str, precision: str) -> Call:
    entry = NETWORKS[name]
    model, x = entry.build(tiny=False)
    mc = sd.MonteCarlo(model, 30, task=entry.task, precision=precision)
    return lambda: mc(x)


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        multiply, count = multiplier(Path(folder)), 10**10
        peak = count / min(timeit.repeat(lambda: multiply(count), number=1, repeat=5))
    print(f"the peak is {2e-9 * peak:.0f} GFLOP/s")
    for name in [name for name in names if name != "--fast"]:
        job = _job(name, "fast" if "--fast" in names else "exact")
        print(f"\n{name}\n{table(job, peak)}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(FIELD))

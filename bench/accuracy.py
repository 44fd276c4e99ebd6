"""The rounding error of each CPU algorithm. Run `python -m bench.accuracy`."""

import torch
import torch.nn.functional as F

import structdrop_fast as sd

# The kernel's size, its stride and the map's side.
ALGORITHMS = {"F(4x4, 3x3)": (3, 1, 16), "F(2x2, 3x3)": (3, 1, 2), "stride 2": (3, 2, 16), "1x1": (1, 1, 16)}
CHANNELS = 512


def errors(taps: int, stride: int, side: int) -> list[float]:
    """Of the output and both gradients against float64: the largest error over the largest value."""
    layer = sd.DropConv2d(CHANNELS, CHANNELS, taps, stride, taps // 2, bias=False)
    x = torch.randn(4, CHANNELS, side, side, requires_grad=True)
    with sd.use_backend("cpu"), sd.use_route("fused"):
        y = layer(x)
    exact, upstream = F.conv2d(x.double(), layer.weight.double(), None, stride, taps // 2), torch.randn(y.shape)
    ours, theirs = ([z.detach(), *torch.autograd.grad(z, (x, layer.weight), upstream.to(z))] for z in (y, exact))
    return [float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours, theirs, strict=True)]


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, shape in ALGORITHMS.items():
        print(name, *(f"{error:.0e}" for error in errors(*shape)))

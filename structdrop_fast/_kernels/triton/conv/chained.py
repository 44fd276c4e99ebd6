"""Launchers of the convolutions that end in a chain, for calls that `chained_plan.unsupported` has passed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...._keys.fusion import Operands
from ...chain.code import Arguments, Code, drop_by
from ...chain.descriptions import ChainedConv
from ...chain.launches import Context
from . import chained_plan, launch
from .chained_kernels import boxed_conv_kernel, depthwise_conv_kernel, gathered_conv_kernel
from .chained_plan import Axis, Box, Stencil, Volumes
from .conv_plan import Tiles, count

# Takes a dense channels-last x, the weight, the prologue's operands and the chain's arguments.
Kernel = Callable[[Tensor, Tensor, Sequence[Tensor], Arguments, Context], None]


def prepare(conv: ChainedConv, code: Code, skips_channels: bool) -> Kernel:
    if conv.before is not None:
        return _masked(conv, code, skips_channels)
    return (_depthwise if conv.depthwise else _boxed if chained_plan.takes_boxes(conv) else _gathered)(conv, code)


def _masked(conv: ChainedConv, code: Code, skips_channels: bool) -> Kernel:
    masked = replace(conv.masked(), skips_channels=skips_channels)
    output, mask = launch.output(masked, code), masked.prologue.mask
    assert mask is not None

    def kernel(x: Tensor, weight: Tensor, norm: Sequence[Tensor], arguments: Arguments, context: Context) -> None:
        scale, shift = [vector.flatten().contiguous() for vector in norm] or (None, None)
        output(x, weight, tuple(arguments), Operands(context.checked_state(mask), scale, shift, words=context.words))

    return kernel


def _options(conv: ChainedConv, code: Code, stencil: Stencil, tiles: Tiles) -> dict[str, object]:
    sizes = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": 255}  # see `Tiles.registers`
    skip = {} if conv.depthwise else {"SKIP": conv.needed_rows and drop_by(conv.needed_rows)}
    return {"CODE": code, "STENCIL": stencil, "TILES": tiles, **skip, **sizes}


def _gathered(conv: ChainedConv, code: Code) -> Kernel:
    stencil, rows, pixels = Stencil.of(conv), conv.needed_rows, conv.x.shape[0] * conv.after.cells
    tiles = chained_plan.plan_product(conv, stencil)
    grid, options = (
        (count(pixels, tiles.m) * count(stencil.out_channels, tiles.n),),
        _options(conv, code, stencil, tiles),
    )
    sizes = Volumes.of(conv), pixels, conv.after.shape[0], stencil.taps * count(stencil.in_channels, tiles.k)

    def kernel(x: Tensor, weight: Tensor, norm: Sequence[Tensor], arguments: Arguments, context: Context) -> None:
        weight, skipped = context.workspace.channels_last(weight), rows and context.words_of(rows)
        with torch.cuda.device_of(x):
            gathered_conv_kernel[grid](x, weight, tuple(arguments), skipped, *sizes, **options)

    return kernel


def _boxed(conv: ChainedConv, code: Code) -> Kernel:
    stencil, volumes, needed, rows = Stencil.of(conv), Volumes.of(conv), conv.needed_rows, conv.x.shape[0]
    tiles = chained_plan.plan_product(conv, stencil)
    if stencil.z == stencil.y == stencil.x == Axis():  # a plain matrix product, whose pixels are all one line
        rows, volumes, box = rows * conv.after.cells, Volumes(1, 1, 1, 1, 1, 1), Box(tiles.m, 1, 1, 1)
    else:
        box = Box.of(tiles.m, rows, volumes)
    total = box.covering((rows, *volumes[3:])) * count(stencil.out_channels, tiles.n)
    programs = chained_plan.persistent_programs(conv, stencil, tiles, total)
    tiles = replace(tiles, stages=2) if programs else tiles  # the chain needs shared memory beside the next tile's
    options = _options(conv, code, stencil, tiles) | {"BOX": box, "PERSISTENT": int(programs is not None)}
    sizes = volumes, rows, conv.after.cells, conv.after.shape[0], total

    def kernel(x: Tensor, weight: Tensor, norm: Sequence[Tensor], arguments: Arguments, context: Context) -> None:
        weight, skipped = context.workspace.channels_last(weight), needed and context.words_of(needed)
        maps = _described(x, [rows, *volumes[:3]], [box.rows, box.depth, box.height, box.width, tiles.k])
        taps = _described(weight, [stencil.out_channels], [tiles.n, tiles.k])
        with torch.cuda.device_of(x):
            boxed_conv_kernel[(programs or total,)](maps, taps, tuple(arguments), skipped, *sizes, **options)

    return kernel


def _described(x: Tensor, lines: list[int], box: list[int]) -> TensorDescriptor:
    """A descriptor is passed by value, so a graph keeps it. Its memory must start on a multiple of 16 bytes."""
    flat = x.movedim(1, -1).reshape(-1)
    flat = flat.clone() if flat.data_ptr() % 16 else flat
    return TensorDescriptor.from_tensor(flat.view(*lines, -1), box)


def _depthwise(conv: ChainedConv, code: Code) -> Kernel:
    stencil, pixels = Stencil.of(conv), conv.x.shape[0] * conv.after.cells
    tiles = chained_plan.plan_depthwise(stencil.in_channels)
    grid, options = (
        (count(pixels, tiles.m) * count(stencil.out_channels, tiles.n),),
        _options(conv, code, stencil, tiles),
    )
    sizes = Volumes.of(conv), pixels, conv.after.shape[0]

    def kernel(x: Tensor, weight: Tensor, norm: Sequence[Tensor], arguments: Arguments, context: Context) -> None:
        with torch.cuda.device_of(x):
            depthwise_conv_kernel[grid](x, weight.movedim(0, -1).contiguous(), tuple(arguments), *sizes, **options)

    return kernel

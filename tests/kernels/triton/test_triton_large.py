"""Indices past 2^31 and 2^32. Only the end of each tensor is checked, and the interpreter runs only those programs."""

import math
import mmap
import sys

import pytest
import torch
from triton_cases import CHANNEL, DEVICE, ELEMENT, assert_same_bits, block, make_mask, needs_backend

from structdrop_fast.reference._philox import philox

pytestmark = [needs_backend, pytest.mark.usefixtures("untuned")]


@pytest.fixture
def last_programs_only(monkeypatch):
    if DEVICE.type == "cuda":
        return
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    call = GridExecutor.__call__

    def call_last(executor, *args, **options):
        skipped = max(0, executor.grid[0] - 4)
        executor.grid = (executor.grid[0] - skipped,)
        move = lambda x, y, z: setattr(interpreter_builder, "grid_idx", (skipped + x, y, z))  # noqa: E731
        monkeypatch.setattr(interpreter_builder, "set_grid_idx", move)
        call(executor, *args, **options)

    monkeypatch.setattr(GridExecutor, "__call__", call_last)
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *args: None)  # the kernel wrote to the tensors


def untouched(count):
    """bfloat16 values that, on the CPU, take memory only once they are written."""
    if DEVICE.type == "cuda":
        if torch.cuda.mem_get_info()[0] < 3 * count:
            pytest.skip("needs more GPU memory")
        return torch.empty(count, dtype=torch.bfloat16, device=DEVICE)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    return torch.frombuffer(mmap.mmap(-1, 2 * count, flags=mmap.MAP_PRIVATE | no_reserve), dtype=torch.bfloat16)


@pytest.mark.usefixtures("last_programs_only")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("spec", [ELEMENT, CHANNEL, block(3)], ids=lambda spec: spec.kind)
def test_the_last_example_of_many(spec, channels_last):
    shape = (2**20 + 3, 64, 8, 8)
    x = untouched(math.prod(shape))
    x = x.view(-1, 8, 8, 64).movedim(-1, 1) if channels_last else x.view(shape)
    x[-1] = 1
    make_mask(spec, shape, state=(7, 0, 0)).to(DEVICE).run(x, x)
    ones = torch.ones(1, *shape[1:], dtype=x.dtype)
    assert_same_bits(x[-1:], make_mask(spec, ones.shape, state=(7, 0, shape[0] - 1)).expected(ones))


@pytest.mark.usefixtures("last_programs_only")
@pytest.mark.parametrize("size", [1, 3], ids=["element", "block"])
@pytest.mark.parametrize("cells", [2**31 - 8, 2**32 - 8], ids=["narrow", "wide"])
def test_the_end_of_one_long_row(cells, size):
    x = untouched(cells).view(1, 1, cells)
    x[..., -200:] = 1
    mask = make_mask(block(size), x.shape, state=(7, 0, 0), site=0).with_mask(threshold=1 << 31, scale=2.0)
    mask.to(DEVICE).run(x, x)

    # At this threshold, channel 0 fires where the first random word is even.
    origins = torch.arange(cells - 200 - size + 1, cells - size + 1)
    fired = philox((origins, *torch.zeros(3, 1, dtype=torch.int64)), torch.tensor(7))[0] % 2 == 0
    dropped = torch.cat([fired, torch.zeros(size - 1, dtype=torch.bool)]).unfold(0, size, 1).any(1)
    assert_same_bits(x[0, 0, -200:], torch.where(dropped, 0.0, 2.0).to(x.dtype))

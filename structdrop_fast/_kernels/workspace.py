"""Memory for the results of kernels."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

LEAST_POOLED = 1 << 19  # bytes; malloc reuses smaller blocks well


class BufferPool:
    """Reuses large CPU buffers. malloc hands them back to the system, and mapping them again costs more than a mask.

    A buffer returns to the pool when its last tensor or view dies, so it can be passed to any code.
    """

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []
        self._lock = threading.Lock()

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        with self._lock:
            block = min((block for block in self._free if size <= len(block) <= 3 * size), key=len, default=None)
            if block is None:
                # The new block can do the work of slightly smaller ones; keeping those too, the pool would only grow.
                for smaller in [block for block in self._free if size // 3 < len(block) < size]:
                    self._free.remove(smaller)
                block = _map(size)
            else:
                self._free.remove(block)
        lease = memoryview(block)
        weakref.finalize(lease, self._free.append, block).atexit = False
        return torch.frombuffer(lease, dtype=dtype, count=count)


def _map(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes: {error}") from error
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


class Workspace:
    """Makes a call's tensors, from a pool if there is one."""

    def __init__(self, pool: BufferPool | None = None) -> None:
        self._pool = pool

    def empty(
        self, shape: Sequence[int], like: Tensor, channels_last: bool, dtype: torch.dtype | None = None
    ) -> Tensor:
        """An uninitialised tensor of (rows, channels, *space)."""
        dtype = dtype or like.dtype
        if self._pool is None and not channels_last:
            return like.new_empty(shape, dtype=dtype)
        flat = self._flat(math.prod(shape), like, dtype)
        return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else flat.view(*shape)

    def contiguous(self, x: Tensor) -> Tensor:
        """`x` as kernels read it: itself, or else a copy."""
        return x if x.is_contiguous() and not x.is_neg() else self.empty(x.shape, x, False).copy_(x)

    def empty_like(self, x: Tensor) -> Tensor:
        return self._flat(x.numel(), x, x.dtype).as_strided(x.shape, torch.empty_like(x, device="meta").stride())

    def _flat(self, count: int, like: Tensor, dtype: torch.dtype) -> Tensor:
        if self._pool is not None and like.is_cpu and count * dtype.itemsize >= LEAST_POOLED:
            return self._pool.empty(count, dtype)
        return like.new_empty(count, dtype=dtype)


class PackedWeights:
    """What launches have packed in the first chunk of a call, for the others. The next call packs anew."""

    def __init__(self, room: int) -> None:
        self.room = room  # the bytes that are left
        self.by_launch: dict[object, tuple[Tensor, Tensor] | None] = {}  # the weights, and whether they are ready


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x.movedim(1, -1).is_contiguous()

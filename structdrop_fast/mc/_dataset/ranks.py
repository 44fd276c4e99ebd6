"""The processes that share one `predict`, and how a failure on one of them reaches the others."""

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..._tree import Tree
from ..._warn import warn


class Ranks:
    """All work between two exchanges runs in `attempt`, so that every rank reaches every exchange."""

    def __init__(self, shard: bool, device: torch.device | None) -> None:
        self.shard = shard
        self.joined = shard and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.joined else (0, 1)
        self._gpu = device if device is not None and device.type == "cuda" else -1  # where NCCL stages objects
        self._failure: Exception | None = None
        if shard and not self.joined and os.environ.get("WORLD_SIZE", "1") != "1":
            warn(
                "WORLD_SIZE is set but there is no process group, so every process predicts all the data; "
                "call torch.distributed.init_process_group first, or pass shard=False"
            )

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Holds an exception back until the next `exchange`."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            self._failure = self._failure or error

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def exchange(self, value: object = None) -> list[Tree]:
        """Each rank's value. If an attempt has failed on any rank, all raise."""
        failure = self._failure
        reports = self.gather((failure and f"{type(failure).__name__}: {failure}", value), everywhere=True)
        if failure is not None:
            raise failure
        for rank, (message, _) in enumerate(reports):
            if message:
                raise RuntimeError(f"predict failed on rank {rank} with {message}")
        return [value for _, value in reports]

    def gather(self, value: object, *, everywhere: bool) -> list[Tree]:
        """Each rank's value, on all ranks or else on rank 0; the others then get none."""
        if self.size == 1:
            return [value]
        values: list[Tree] = [None] * self.size if everywhere or self.rank == 0 else []
        with torch.cuda.device(self._gpu):
            if everywhere:
                dist.all_gather_object(values, value)
            else:
                dist.gather_object(value, values or None, dst=0)
        return values


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        if tensor.layout == torch.strided and not tensor.is_quantized and tensor.numel():
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.view(tensor.shape).copy_(tensor.detach())
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
    return total

"""The processes that share one `predict`, and how a failure on one of them reaches the others."""

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._warn import warn
from ...nn._checks import check_gathered
from ...nn._sites import masking_of

_T = TypeVar("_T")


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

    def exchange(self, value: _T) -> list[_T]:
        """Each rank's value. If an attempt has failed on any rank, all raise."""
        failure = self._failure
        reports = self.gather((failure and f"{type(failure).__name__}: {failure}", value), everywhere=True)
        if failure is not None:
            raise failure
        for rank, (message, _) in enumerate(reports):
            if message:
                raise RuntimeError(f"predict failed on rank {rank} with {message}")
        return [value for _, value in reports]

    def gather(self, value: _T, *, everywhere: bool) -> list[_T]:
        """Each rank's value, on all ranks or else on rank 0; the others then get none."""
        if self.size == 1:
            return [value]
        values = [value] * self.size if everywhere or self.rank == 0 else []
        with torch.cuda.device(self._gpu):
            if everywhere:
                dist.all_gather_object(values, value)
            else:
                dist.gather_object(value, values or None, dst=0)
        return values

    @contextlib.contextmanager
    def one_model(self, model: nn.Module) -> Iterator[None]:
        """All ranks use rank 0's buffers meanwhile: distributed training leaves each its own BatchNorm statistics."""
        buffers: dict[str, Tensor] = {}
        fixed: dict[str, object] = {}  # what no training leaves different
        with self.attempt():
            if self.size > 1:
                check_gathered(model, hooks_run=False)
                buffers = dict(model.named_buffers(remove_duplicate=False))
                fixed = dict.fromkeys(buffers, "a buffer") | {n: checksum([x]) for n, x in model.named_parameters()}
                fixed |= {f"{n}.p": masking.p for n, m in model.named_modules() if (masking := masking_of(m))}
        reports = self.exchange((fixed, {name: checksum([x]) for name, x in buffers.items()}))
        for rank, (theirs, _) in enumerate(reports):
            for name in sorted(dict(theirs.items() ^ reports[0][0].items())):
                raise ValueError(f"{name} differs between ranks 0 and {rank}; load one checkpoint on all ranks")
        names = [name for name in buffers if len({sums[name] for _, sums in reports}) > 1]
        shared = self.exchange({name: buffers[name].cpu() for name in names if self.rank == 0})[0]
        with contextlib.ExitStack() as stack:
            for name, value in shared.items():
                owner, _, key = name.rpartition(".")
                slots = model.get_submodule(owner)._buffers
                stack.callback(slots.__setitem__, key, buffers[name])
                slots[key] = value.to(buffers[name].device)
            yield


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        if tensor.layout == torch.strided and not tensor.is_quantized and tensor.numel():
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.view(tensor.shape).copy_(tensor.detach())
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
    return total

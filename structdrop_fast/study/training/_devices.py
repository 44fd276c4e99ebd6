"""Where a command runs: its device and, under torchrun, its place among the ranks."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import CommandError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    def lead(self, job: Callable[[], _T]) -> _T:
        """Runs `job` on rank 0 alone. Every rank gets its result, or the error that the user is to see."""
        if self.count == 1:
            return job()
        outcome: list[_T | Exception | None] = [None]
        if self.rank == 0:
            try:
                outcome = [job()]
            except (CommandError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast(_T, outcome[0])

    def agree(self, value: object) -> bool:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return all(other == value for other in values)

    def add_up(self, tensors: Sequence[Tensor], *, scale: float = 1) -> None:
        """Replaces each tensor by its sum over the ranks, times `scale`.

        DistributedDataParallel regroups its buckets after a process's first step, which changes the order of the
        additions. With one buffer, a resumed run rounds as an unbroken one does.
        """
        if self.count > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, part in zip(tensors, flat.mul_(scale).split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))


def alone(command: str, device: str | None) -> Ranks:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        hint = "; start it once for each device, with the same --out" if command in ("study", "active") else ""
        raise CommandError(f"{command} does not run under torchrun{hint}")
    return Ranks(_device(device))


@contextlib.contextmanager
def together(device: str | None) -> Iterator[Ranks]:
    """Joins torchrun's process group, if there is one. Each rank takes the GPU of its local number."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(_device(device))
        return
    if device == "cuda" or (device is None and torch.cuda.is_available()):
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    elif device not in (None, "cpu"):
        raise CommandError(f"under torchrun --device must be cpu or cuda, got {device}")
    chosen = _device(device)
    try:
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    except ValueError as error:
        raise CommandError(f"WORLD_SIZE is set, but the ranks cannot meet: {error}") from None
    try:
        yield Ranks(chosen, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


def _device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise CommandError(f"there is no device {device}: torch sees {torch.cuda.device_count()} CUDA devices")
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.deterministic = True  # or a resumed run would round differently
    return device

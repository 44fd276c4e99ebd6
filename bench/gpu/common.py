"""What the GPU benchmarks share. A dry run takes tiny CPU tensors, and Triton's interpreter."""

import os
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

from structdrop_fast._ir.ops import Pipeline
from structdrop_fast._kernels import autotune_case, select
from structdrop_fast._kernels.gpu.recorder import Recorder
from structdrop_fast._kernels.target import Context, Schedule
from structdrop_fast._kernels.workspace import Workspace
from structdrop_fast._keys import Draw

from ..race import Call, Race

DRY = os.environ.get("STRUCTDROP_GPU_DRY_RUN") == "1"
DEVICE = torch.device("cpu") if DRY else torch.device("cuda", 0)
BACKENDS = [name for name in ("cuda", "triton") if select.load(name).missing() is None and not (DRY and name == "cuda")]
SAMPLES = 4 if DRY else 30
CALLS = 1 if DRY else 10  # in one measurement of a short job, so that the first launch's latency does not count

Timed = Callable[[Race], None]
needs_device = pytest.mark.skipif(not (DRY or torch.cuda.is_available()), reason="needs a GPU")


def maps(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype, device=DEVICE).movedim(-1, 1)


def launches(pipeline: Pipeline, schedules: dict[str, Schedule]) -> tuple[dict[str, Call], list[Tensor]]:
    """A call for each schedule of one op, and the random inputs that they share."""
    tensors, state, (op,) = autotune_case.random_inputs(pipeline), Draw.of(None, 0, DEVICE).state, pipeline.ops
    words = select.load("triton").bind_words(op.masks, DEVICE)(state)

    def call(schedule: Schedule) -> Call:
        kernel = select.bind(schedule)
        return lambda: kernel(tensors, Context(Workspace(), state, words))

    return {name: call(schedule) for name, schedule in schedules.items()}, tensors


def on_device(job: str, contenders: dict[str, Call], yardsticks: tuple[str, ...] = ()) -> Race:
    """A race between graphs, in which the host takes no part."""

    def replay(call: Call) -> Call:
        call()  # which compiles
        return call if DRY else Recorder(DEVICE).record(lambda: call() is None)[0]

    replays = {name: replay(call) for name, call in contenders.items()}
    return Race(job, replays, device=DEVICE.type, yardsticks=yardsticks, calls=CALLS)

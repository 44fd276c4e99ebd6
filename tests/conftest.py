import contextlib
import os

import pytest
import torch

os.environ["STRUCTDROP_STRICT"] = "1"
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined

from structdrop_fast._kernels import select
from structdrop_fast._kernels.cpu import library

with contextlib.suppress(ImportError):  # the GPU tests run without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=60,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_prepared():
    """Tests replace kernels and rules, which a launch from an earlier test would not see."""
    select._launches.clear()


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRUCTDROP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request):
    """Runs the test on each build of the CPU library. `use_backend` raises where the kernels are missing."""
    import structdrop_fast as sd

    with sd.use_backend("cpu"):
        if request.param not in library.usable():
            pytest.skip(f"this CPU has no {request.param}")
        with library.using(library.path_of(request.param)):
            yield request.param


@pytest.fixture
def stops_from_eight(monkeypatch):
    """Early stopping tests from 8 samples on, whatever the tolerance, so that few samples show every path."""
    monkeypatch.setattr("structdrop_fast.mc._runtime.stopping.least_samples", lambda tolerance, link: 8)


@pytest.fixture
def threads():
    """Sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

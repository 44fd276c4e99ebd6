import pytest
import torch

import structdrop_fast as sd


@pytest.fixture(params=["cuda", "triton"] if torch.cuda.is_available() else ["cpu"])
def backend(request):
    """Forces a backend, in backward passes too, and turns TF32 off. A backend that is missing fails the test."""
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        with sd.use_backend(request.param), torch.autograd.set_multithreading_enabled(False):
            yield request.param
    finally:
        torch.backends.cudnn.allow_tf32 = allowed

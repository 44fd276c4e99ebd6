import pytest

import structdrop_fast as sd
from structdrop_fast._kernels import timing


@pytest.fixture
def fresh_routes(monkeypatch, tmp_path):
    """The Triton backend in full precision, with no route pinned or remembered."""
    from triton_conv_cases import without_tf32  # it needs Triton, which collecting this folder must not

    monkeypatch.setenv("STRUCTDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STRUCTDROP_ROUTE", raising=False)
    monkeypatch.setattr(timing, "_choices", {})
    with sd.use_backend("triton"), without_tf32():
        yield

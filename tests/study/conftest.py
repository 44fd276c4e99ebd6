import pytest

from structdrop_fast.mc._tune import places, search


@pytest.fixture
def brief_tuning(monkeypatch):
    """`tune` tries the head alone."""
    monkeypatch.setattr(search, "_RATES", ())
    monkeypatch.setattr(places, "_DEPTHS", 0)

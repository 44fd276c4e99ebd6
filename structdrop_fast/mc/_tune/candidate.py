"""One choice of dropout: how it is put into a model, and the code that does the same."""

import dataclasses

from torch import nn

from ...nn import add_dropout
from ...nn._sites import masking_of


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Arguments of `add_dropout`. The model's own dropout at its own rates has `p` None."""

    kind: str
    p: float | None
    where: tuple[str, ...] = ()

    @property
    def functional(self) -> bool:
        """Whether functional dropout samples too. It is the model's own, and always keeps its rates."""
        return self.kind == "own"

    def apply(self, model: nn.Module) -> nn.Module:
        """In place."""
        for kind, p, where in self._calls(model):
            add_dropout(model, kind, p, where=where or None)
        return model

    def code(self, model: nn.Module) -> str:
        """An expression that does `apply` to a variable `model`."""
        code = "model"
        for kind, p, where in self._calls(model):
            code = f"sd.add_dropout({code}, {kind!r}, {p}{f', where={list(where)}' if where else ''})"
        return code

    def __str__(self) -> str:
        place = " to ".join(dict.fromkeys(name.removesuffix(".*") for name in self.where[:1] + self.where[-1:]))
        return f"{self.kind} {'dropout' if self.p is None else self.p}{place and ' in ' + place}"

    def _calls(self, model: nn.Module) -> list[tuple[str, float, tuple[str, ...]]]:
        """Added dropout samples alone, so the model's own is turned off."""
        calls = [] if self.p is None else [(self.kind, self.p, self.where)]
        return [("own", 0, ()), *calls] if self.kind != "own" and rates_of(model) else calls


def rates_of(model: nn.Module) -> set[float]:
    """Those above 0, of its dropout layers."""
    return {masking.p for masking in map(masking_of, model.modules()) if masking is not None and masking.p > 0}

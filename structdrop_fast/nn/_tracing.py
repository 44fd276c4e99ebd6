"""A torch.fx tracer that other threads can live with: torch.fx patches nn.Module for the whole process."""

import threading
from collections.abc import Callable

from torch import fx, nn

from .._tree import Kwargs, Tree
from .._undo import fork_safe_lock

_tracing = fork_safe_lock()


class Tracer(fx.Tracer):
    """Traces one model at a time, and lets the modules of other threads run as usual. Subclasses override `record`."""

    def trace(
        self, root: nn.Module | Callable[..., object], concrete_args: dict[str, object] | None = None
    ) -> fx.Graph:
        with _tracing:
            self._thread = threading.get_ident()
            return super().trace(root, concrete_args)

    def getattr(self, attr: str, attr_val: object, parameter_proxy_cache: dict[str, fx.Proxy]) -> object:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(self, m: nn.Module, forward: Callable[..., Tree], args: tuple, kwargs: Kwargs) -> Tree:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return self.record(m, forward, args, kwargs)

    def record(self, m: nn.Module, forward: Callable[..., Tree], args: tuple, kwargs: Kwargs) -> Tree:
        return super().call_module(m, forward, args, kwargs)

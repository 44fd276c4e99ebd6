"""A torch.fx tracer that other threads can live with: torch.fx patches nn.Module for the whole process."""

import threading
from collections.abc import Callable
from typing import Any

from torch import fx, nn

_tracing = threading.RLock()


class Tracer(fx.Tracer):
    """Traces one model at a time, and lets the modules of other threads run as usual. Subclasses override `record`."""

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        with _tracing:
            self._thread = threading.get_ident()
            return super().trace(root, concrete_args)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return self.record(m, forward, args, kwargs)

    def record(self, m: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        return super().call_module(m, forward, args, kwargs)

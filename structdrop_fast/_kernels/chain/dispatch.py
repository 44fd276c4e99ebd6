"""Picks the backend of a chain, and the route of a convolution that ends in one."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ..._keys import Mask
from .. import backends, pins, timing
from ..pins import FUSED, UNFUSED
from ..triton.conv import chained_plan, kept_plan
from ..triton.mask.plan import draws_while_applying
from . import routes, self_check, trials
from .code import covers_map
from .descriptions import Chain, ChainedConv
from .launches import Binder, Context, Launch

_works: dict[tuple[str, torch.device], bool] = {}


def serves(device: torch.device) -> bool:
    """Whether chains run on `device`. On either GPU backend, Triton stores their masks and sums for their norms."""
    if device.type != "cuda" and (device.type != "cpu" or backends.forced() != "triton"):
        return False
    return backends.choose(device).NAME != "reference" and backends.triton_works(device) and _passes("triton", device)


def prepare_chain(chain: Chain) -> Launch:
    """Takes x and then the operands."""
    own = backends.choose(chain.device).NAME == "cuda" and _passes("cuda", chain.device)
    return on_backend("cuda" if own else "triton", chain)


def on_backend(name: str, chain: Chain) -> Launch:
    # The sums for a norm read stored words, so the kernel can draw only a mask that comes after it.
    links = chain.links[chain.links.index(chain.norm) :] if chain.norm else chain.links
    drawn = next((m for m in links if isinstance(m, Mask) and not covers_map(m) and draws_while_applying(m)), None)
    bind = Binder(chain, drawn)
    kernel = backends.load(name).prepare_chain(chain, bind.code, drawn)  # type: ignore[attr-defined]

    def run(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        arguments, results = bind(tensors[0], tensors[1:], context)
        kernel(arguments, drawn and context.checked_state(drawn))
        return results

    return Launch(run, True, f"{name} chain kernel")


def prepare_conv(conv: ChainedConv) -> Launch:
    """On a GPU this may run a trial."""
    reason = "the route is pinned to unfused" if pins.pinned() == UNFUSED else chained_plan.unsupported(conv)
    if reason is None:
        skips_channels = conv.before is not None and kept_plan.pays(conv.masked())
        kind = trials.kind_of(conv, backends.choose(conv.x.device).NAME, skips_channels)
        choice = timing.choose(conv.x.device, kind, lambda: trials.trial(conv, prepare_chain, skips_channels))
        if choice.route == FUSED:
            skips = ", skips dropped rows" * chained_plan.skips_rows(conv) + ", skips dropped channels" * skips_channels
            return Launch(routes.fused(conv, prepare_chain, skips_channels), True, f"fused convolution{skips}")
        reason = choice.reason
    return Launch(routes.unfused(conv, prepare_chain), False, f"PyTorch's convolution: {reason}")


def prepare_words(masks: Sequence[Mask], device: torch.device) -> Callable[[Tensor], Mapping[Mask, Tensor]]:
    """From a state to the words of the channel and layer masks among these, in one launch."""
    from ..triton.mask.words import prepare_maps

    wanted = [mask for mask in dict.fromkeys(masks) if covers_map(mask) and not mask.pitch]
    if not wanted or backends.capturing(device):  # which could not copy their table to the device
        return lambda state: {}
    return prepare_maps(wanted, device)


def _passes(name: str, device: torch.device) -> bool:
    """The self-check waits for the device, so during a capture a backend that has not had it is not used."""
    if device.type == "cuda" and (name, device) not in _works and not backends.capturing(device):
        failure = self_check.failure(functools.partial(on_backend, name), device)
        _works[name, device] = failure is None
        if failure is not None:
            reason = f"the {name} chain kernel failed its self-check on {device}: {failure}"
            warnings.warn(f"{reason}; structdrop_fast will not use it there", stacklevel=2)
    return _works.get((name, device), device.type != "cuda")

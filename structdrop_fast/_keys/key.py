"""Keys: which part of the random stream a mask comes from. docs/mask-stream.md gives the format."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_choice, check_int
from .strata import check_strata

# How many values each field of the Philox counter holds.
SEEDS = 1 << 64
POSITIONS = 1 << 32
EXAMPLES = 1 << 32
SAMPLES = 1 << 24
SITES = 1 << 16
CALLS = 1 << 16

MASK_MODES = ("independent", "shared")


@dataclass(frozen=True)
class Key:
    """Names one mask. The same key, rate and shape give the same mask on every backend.

    Args:
        seed: from 0 to 2**64 - 1.
        site: the layer's index among the model's stochastic modules.
        call: how often that layer has already run in this pass.
        sample: the number of the Monte Carlo sample.
        first_example: the number of the input's first row; the others count up from it.
        masks: "independent" gives each example its own mask, "shared" gives all the same one.
        stratified: over `samples` samples, drop each unit as near to its expected number of times as can be.
        samples: how many samples there are. Only stratified masks need it, and depend on it.
    """

    seed: int
    _: KW_ONLY
    site: int = 0
    call: int = 0
    sample: int = 0
    first_example: int = 0
    masks: str = "independent"
    stratified: bool = False
    samples: int | None = None

    def __post_init__(self) -> None:
        limits = {"seed": SEEDS, "site": SITES, "call": CALLS, "sample": SAMPLES, "first_example": EXAMPLES}
        for name, limit in limits.items():
            object.__setattr__(self, name, check_int(name, getattr(self, name), 0, limit - 1))
        check_choice("masks", self.masks, MASK_MODES)
        check_strata(self.stratified, self.samples)
        if self.samples is not None:
            object.__setattr__(self, "samples", check_int("samples", self.samples, 1, SAMPLES))
            if self.sample >= self.samples:
                raise ValueError(f"sample must be less than samples={self.samples}, got {self.sample}")


class Draw(NamedTuple):
    """A key in the form that kernels take.

    What changes from call to call is in a tensor on the input's device, so compiled and captured graphs can be reused.
    """

    state: Tensor  # int64: the seed, the first sample, the first example; then, if set, each row's offset from it
    site_word: int  # the site and the call, as the counter's last word
    shared: bool
    strata: int = 0  # the number of samples that the masks are stratified over; 0 for independent masks

    @staticmethod
    def of(key: Key | None, rows: int, device: torch.device) -> "Draw":
        """The draw that `key` names for `rows` examples or, without a key, a new one from torch's generator."""
        if key is None:
            # Kernels keep only the low bits of the sample and the example, so one call can fill all three.
            return Draw(torch.randint(1 << 62, (3,), dtype=torch.int64, device=device), 0, False)
        if not isinstance(key, Key):
            raise TypeError(f"key must be a structdrop_fast.Key or None, got {key!r}")
        check_examples(key.first_example, rows)
        if device.type == "cpu":
            state = torch.tensor(state_of(key), dtype=torch.int64, device=device)
        else:
            state = write_state(torch.empty(3, dtype=torch.int64, device=device), key)
        return Draw.at(state, site_word(key.site, key.call), key)

    @staticmethod
    def at(state: Tensor, word: int, key: Key) -> "Draw":
        """The draw at a `site_word`, for the state of `key`."""
        return Draw(state, word, key.masks == "shared", check_strata(key.stratified, key.samples))


def write_state(state: Tensor, key: Key) -> Tensor:
    """Fill a draw's state value by value: a copy from the host would wait for the device, and cannot be captured."""
    for index, value in enumerate(state_of(key)):
        state[index].fill_(value)
    return state


def state_of(key: Key) -> list[int]:
    return [key.seed - SEEDS if key.seed >= SEEDS // 2 else key.seed, key.sample, key.first_example]


def site_word(site: int, call: int) -> int:
    return check_int("site", site, 0, SITES - 1) * CALLS + check_int("call", call, 0, CALLS - 1)


def check_examples(first_example: int, rows: int) -> None:
    if first_example + rows > EXAMPLES:
        raise ValueError(f"first_example={first_example} and {rows} rows run past the last example number, 2**32 - 1")

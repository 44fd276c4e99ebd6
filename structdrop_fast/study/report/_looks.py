"""The name, colour and marker of each method and acquisition function, the same in every table and figure."""

from typing import NamedTuple

from .._errors import printable


class Look(NamedTuple):
    label: str
    colour: str
    marker: str


# Methods take Okabe and Ito's colour-blind-safe palette, and acquisition functions Paul Tol's muted one.
_LOOKS = {
    "deterministic": Look("Deterministic", "#000000", "o"),
    "one pass": Look("One pass", "#777777", "o"),
    "temperature": Look("Temperature", "#CC79A7", "X"),
    "tuned": Look("Tuned", "#999933", "*"),
    "element": Look("Element", "#E69F00", "v"),
    "block": Look("Block", "#56B4E9", "s"),
    "channel": Look("Channel", "#D55E00", "D"),
    "layer": Look("Layer", "#0072B2", "^"),
    "ensemble": Look("Ensemble", "#009E73", "P"),
    "entropy": Look("Entropy", "#332288", "s"),
    "bald": Look("BALD", "#AA4499", "^"),
    "variation_ratio": Look("Variation ratio", "#117733", "D"),
    "power_bald": Look("PowerBALD", "#999933", "v"),
    "batch_bald": Look("BatchBALD", "#44AA99", "P"),
    "random": Look("Random", "#888888", "o"),
}


def look(name: str) -> Look:
    return _LOOKS.get(name) or Look(printable(name), "#555555", "*")

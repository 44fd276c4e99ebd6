"""The name, colour and marker of each method and acquisition function, the same in every table and figure."""

from typing import NamedTuple

from .._errors import printable


class Style(NamedTuple):
    label: str
    colour: str
    marker: str


# Methods take Okabe and Ito's colour-blind-safe palette, and acquisition functions Paul Tol's muted one.
_STYLES = {
    "deterministic": Style("Deterministic", "#000000", "o"),
    "one pass": Style("One pass", "#777777", "o"),
    "plain": Style("Plain model", "#000000", "o"),
    "samples": Style("Monte Carlo", "#0072B2", "D"),
    "temperature": Style("Temperature", "#CC79A7", "X"),
    "tuned": Style("Tuned", "#999933", "*"),
    "element": Style("Element", "#E69F00", "v"),
    "block": Style("Block", "#56B4E9", "s"),
    "channel": Style("Channel", "#D55E00", "D"),
    "layer": Style("Layer", "#0072B2", "^"),
    "ensemble": Style("Ensemble", "#009E73", "P"),
    "entropy": Style("Entropy", "#332288", "s"),
    "bald": Style("BALD", "#AA4499", "^"),
    "variation_ratio": Style("Variation ratio", "#117733", "D"),
    "power_bald": Style("PowerBALD", "#999933", "v"),
    "batch_bald": Style("BatchBALD", "#44AA99", "P"),
    "random": Style("Random", "#888888", "o"),
}


def style_of(name: str) -> Style:
    return _STYLES.get(name) or Style(printable(name), "#555555", "*")

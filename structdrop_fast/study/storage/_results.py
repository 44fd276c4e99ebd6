"""The content of results.json, from which the report is made.

Accuracy, confidence and ECE are fractions; NLL and entropy are in nats. There is no NaN or infinity: a figure that is
undefined or infinite is None. Lists are in the order in which they should be shown.

A method is "deterministic", "temperature" (that network, temperature-scaled), "element", "block", "channel", "layer",
"ensemble" or "tuned" (the first network, with the dropout and temperature that `tune` chose). `structdrop evaluate`
calls a dropout network's pass with dropout off "one pass". `sd.report` has "plain", "temperature", and "samples" or
"ensemble".
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict


class Estimate(TypedDict):
    value: float | None
    standard_error: float | None  # the standard deviation over bootstrap resamples of the test set's groups


class _Grouped(TypedDict, total=False):
    groups: int  # those among a bin's count, where its labels are not independent


class Bin(_Grouped):
    """One of 20 equal bins of top-class confidence. Empty bins are left out."""

    low: float
    high: float
    count: int
    confidence: float
    accuracy: float


class Calibration(TypedDict):
    """`metrics.CalibrationDecomposition` of the top class's confidence."""

    calibration_error: float
    squared_error: float
    resolution: float
    label_variance: float
    within_bins: float


class Members(TypedDict):
    method: str
    p: float | None  # None without structured dropout
    members: int  # samples, networks, or 1


class Method(Members):
    """Measures on the test set, at the rate with the lowest validation NLL."""

    temperature: float | None  # fitted on the validation set, for "temperature" and "tuned"
    accuracy: Estimate
    nll: Estimate
    brier: Estimate  # summed over classes; the paper's is this over the number of classes
    ece: Estimate
    reliability: list[Bin]
    calibration: Calibration


class Agreement(Members):
    """How alike the first `members` members are on the test set. In a study p is 0.1, and `members` is 5 at most."""

    kappa: float | None  # inter-rater agreement; lower is more diverse
    member_accuracy: float  # their mean
    correlation: float | None  # of their errors


class Ambiguity(Members):
    """The Brier scores of all the members on the test set, and what their correlation predicts."""

    member_error: float  # their mean
    ambiguity: float
    ensemble_error: float  # of their mean prediction: `member_error` less `ambiguity`
    correlation: float
    floor: float  # with ever more members
    enough_members: int | None  # the fewest that come within 1% of the floor


class MembersCurve(TypedDict):
    """Test measures of the mean of so many members. The lists are equally long."""

    method: str
    p: float | None
    members: list[int]
    accuracy: list[float]
    ece: list[float]


class RateCurve(TypedDict):
    """The search for p, in rising order; it may have one point. The lists are equally long."""

    method: str
    chosen: float
    p: list[float]
    validation_nll: list[float | None]
    validation_accuracy: list[float]
    test_nll: list[float | None]
    test_accuracy: list[float]


class RiskCurve(TypedDict):
    """The error rate among the most confident test images, at each hundredth of them."""

    method: str
    coverage: list[float]
    risk: list[float]
    area: float  # over all the images


class Unfamiliar(TypedDict):
    """The entropy of the mean prediction, on the test set and on inputs from outside the classes."""

    method: str
    test_entropy: float  # the mean
    unfamiliar_entropy: float
    auroc: float  # the chance that an unfamiliar input has a higher entropy than a test image


class Shifted(TypedDict):
    """Measures on the test set, as it is and after a change to its images."""

    shift: str  # "none", "noise" or "blur"
    method: str
    accuracy: Estimate
    nll: Estimate
    ece: Estimate
    auroc: float | None  # of the entropy, as a sign of an error


class ActiveCurve(TypedDict):
    acquisition: str  # a score of `acquire`
    labels: list[int]  # the size of the training set in each round
    accuracy: list[list[float]]  # on the test set: a list for each repeat, as long as `labels`


class Data(TypedDict):
    name: str
    classes: list[str]
    image_shape: list[int]  # channels, height, width
    train: int  # numbers of images; in active learning `train` is the pool
    validation: int
    test: int
    unfamiliar: int


# By the name of the flag, with underscores: "depth", "width", "epochs", "batch_size", "p", "samples", "seed", ...
Setting = str | float | Sequence[float] | Sequence[str] | None
Settings = Mapping[str, Setting]


class Active(TypedDict):
    settings: Settings  # with "dropout" and "p"
    data: Data
    curves: list[ActiveCurve]


class Rule(TypedDict):
    """The attributes of a `Referral`, and how well its score finds errors."""

    method: str
    risk: float
    score: str
    threshold: float
    coverage: float
    error: float
    auroc: float | None


class ClassCoverage(TypedDict):
    name: str
    count: int
    accuracy: float
    coverage: float


class Sets(TypedDict):
    """Of `Conformal`, with its mean size, and the classes that have a label."""

    method: str
    level: float
    size: float
    classes: list[ClassCoverage]


class Intervals(TypedDict):
    """Of a regression. `coverage` and the mean `width` are at `level`, and `covered` is at each of `levels`."""

    method: str
    rmse: float
    nll: float | None
    level: float
    coverage: float
    width: float
    levels: list[float]
    covered: list[float]


class Results(TypedDict, total=False):
    """Any section may be absent. The results of `structdrop active` alone have only `active`."""

    format: str  # "structdrop_fast.results"
    version: int
    software: dict[str, str]  # the versions that measured
    settings: Settings
    data: Data
    methods: list[Method]
    agreement: list[Agreement]
    ambiguity: list[Ambiguity]
    against_members: list[MembersCurve]
    against_p: list[RateCurve]
    diverged: list[str]  # the networks that the search left out, by the names of their folders
    risk_coverage: list[RiskCurve]
    unfamiliar: list[Unfamiliar]
    shifted: list[Shifted]
    against_temperature: Estimate  # the NLL of `sd.report`'s predictor, less temperature scaling's
    referral: list[Rule]
    sets: list[Sets]
    intervals: list[Intervals]
    active: list[Active]  # one for each kind and rate of dropout

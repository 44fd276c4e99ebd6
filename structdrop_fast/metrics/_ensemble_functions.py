"""The measures of an ensemble, in one call. The members may be MC samples, networks or trees."""

from ._ensemble_scores import EnsembleScores
from ._inputs import Values
from ._results import AmbiguityDecomposition, MemberCorrelation, MemberCurves


def interrater_agreement(
    member_probs: Values, labels: Values, *, ignore_index: int | None = None, class_axis: int = 1
) -> float:
    """Fleiss' kappa of which members are right on each example. Lower is more diverse.

    It is 1 when the members never disagree, even if all are always right. It needs two members or more.

    Args:
        member_probs: probabilities, not logits, of shape (T, N, classes) or (T, N, classes, *space).
        labels: class numbers of shape (N,) or (N, *space).
        ignore_index: a label whose examples are left out.
        class_axis: where the classes are in one member's probabilities.
    """
    return (
        EnsembleScores(ignore_index=ignore_index)
        .update(member_probs, labels, class_axis=class_axis)
        .interrater_agreement()
    )


def ambiguity_decomposition(
    members: Values,
    targets: Values,
    *,
    task: str = "classification",
    ignore_index: int | None = None,
    class_axis: int = 1,
) -> AmbiguityDecomposition:
    """The squared error of the members' mean, as their own mean error minus their spread about that mean.

    Args:
        members: probabilities (T, N, classes, *space) or, for regression, values (T, N, ...).
        targets: class numbers (N, *space) or, for regression, values (N, ...).
        task: under "classification" the squared error is the Brier score, summed over classes; under "regression" it
            is the mean over all values.
        ignore_index: a label whose examples are left out.
        class_axis: where the classes are in one member's probabilities.
    """
    return (
        EnsembleScores(task=task, ignore_index=ignore_index)
        .update(members, targets, class_axis=class_axis)
        .ambiguity_decomposition()
    )


def member_correlation(
    members: Values,
    targets: Values,
    *,
    task: str = "classification",
    ignore_index: int | None = None,
    class_axis: int = 1,
) -> MemberCorrelation:
    """The correlation of the members' errors, with the squared error that it predicts for any number of members.

    It is 1 for equal members, and needs two or more. Arguments are as for `ambiguity_decomposition`.
    """
    return (
        EnsembleScores(task=task, ignore_index=ignore_index)
        .update(members, targets, class_axis=class_axis)
        .member_correlation()
    )


def member_curves(
    members: Values,
    targets: Values,
    *,
    task: str = "classification",
    bins: int = 20,
    orders: int = 1,
    ignore_index: int | None = None,
    class_axis: int = 1,
) -> MemberCurves:
    """Squared error, accuracy, NLL and ECE of the mean of the first 1, 2, ... T members.

    `orders` smooths the curves: they are the mean over that many rotations of the members' order, at most T. Other
    arguments are as for `ambiguity_decomposition`.
    """
    scores = EnsembleScores(task=task, bins=bins, orders=orders, ignore_index=ignore_index)
    return scores.update(members, targets, class_axis=class_axis).member_curves()

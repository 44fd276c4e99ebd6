"""The members of a scikit-learn ensemble, found by their attributes so that scikit-learn is never imported."""

import numpy as np
import torch
from torch import Tensor


def member_predictions(ensemble: object, x: object) -> Tensor:
    """What each member of a fitted scikit-learn forest or bagging ensemble predicts, in float64 on the CPU.

    A classifier gives probabilities (T, N, classes) in the order of its `classes_`, and a regressor values (T, N) or
    (T, N, outputs). Their mean is the ensemble's own prediction; one that combines them otherwise is refused.

    Each member sees its own features, and gives 0 to classes that it never saw. Labels must be indices into `classes_`.

    Args:
        ensemble: such as a RandomForestClassifier, an ExtraTreesRegressor or a BaggingClassifier.
        x: the features, as its `predict` takes them, or a tensor.
    """
    name = type(ensemble).__name__
    if not hasattr(ensemble, "estimators_") or not hasattr(ensemble, "predict"):
        hint = "for a Pipeline, pass pipeline[-1] and pipeline[:-1].transform(x)"
        raise TypeError(f"ensemble must be a fitted forest or bagging ensemble, got a {name} that is not; {hint}")
    classes = getattr(ensemble, "classes_", None)
    if isinstance(classes, list):
        raise ValueError(f"this {name} has {len(classes)} outputs, and only a regressor may have more than one")
    not_a_mean = TypeError(f"{name} does not predict the plain mean of its members, as forests and bagging do")
    predict = getattr(ensemble, "predict" if classes is None else "predict_proba", None)
    if predict is None or not all(hasattr(member, "predict") for member in ensemble.estimators_):
        raise not_a_mean

    x = x.detach().cpu().numpy() if isinstance(x, Tensor) else x
    own = predict(x)  # this also checks x
    table = x.tocsr() if hasattr(x, "tocsr") else np.asarray(x)
    subsets = getattr(ensemble, "estimators_features_", None)
    result = np.zeros((len(ensemble.estimators_), *own.shape))
    for number, member in enumerate(ensemble.estimators_):
        features = table if subsets is None else table[:, subsets[number]]
        # Members learn class numbers, not the user's labels, and one may have seen only some of them.
        if classes is None:
            values = member.predict(features)
            if values.size != own.size:
                raise not_a_mean
            result[number] = values.reshape(own.shape)
        elif hasattr(member, "predict_proba"):
            result[number][:, member.classes_.astype(int)] = member.predict_proba(features)
        else:
            result[number, np.arange(len(own)), member.predict(features).astype(int)] = 1
    if not np.allclose(result.mean(0), own, rtol=0, atol=1e-5 * np.abs(result).max()):
        raise not_a_mean
    return torch.from_numpy(result)

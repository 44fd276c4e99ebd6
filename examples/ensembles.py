"""Set trees, forests and MC dropout side by side: test error against members, measured and predicted.

    python examples/ensembles.py

The mean of B members, each with squared error v and correlation rho, has squared error rho v + (1 - rho) v / B. Here v
and rho come from the first few members alone, and predict the rest of the curve. The data ships with scikit-learn.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn import datasets, ensemble, linear_model, model_selection, preprocessing, tree
from torch import Tensor, nn

import structdrop_fast as sd

DATA = {  # for each task: a loader, a title and the name of its squared error
    "classification": (datasets.load_digits, "Digits", "Brier score"),
    "regression": (datasets.load_diabetes, "Diabetes", "mean squared error"),
}


def trees_and_lines(task: str, x: np.ndarray, y: np.ndarray, test_x: np.ndarray, members: int) -> dict[str, Tensor]:
    """Each method's test predictions, members first."""
    if task == "classification":
        one, bagging, forest = tree.DecisionTreeClassifier, ensemble.BaggingClassifier, ensemble.RandomForestClassifier
        linear, predict, features = linear_model.LogisticRegression(), "predict_proba", math.isqrt(x.shape[1])
    else:
        one, bagging, forest = tree.DecisionTreeRegressor, ensemble.BaggingRegressor, ensemble.RandomForestRegressor
        linear, predict, features = linear_model.LinearRegression(), "predict", x.shape[1] // 3
    singles = {"single tree": one(random_state=0), "linear model": linear}
    ensembles = {
        "bagging": bagging(one(), members, random_state=0),
        "random subspaces": bagging(one(), members, bootstrap=False, max_features=0.5, random_state=0),
        "random forest": forest(members, max_features=features, random_state=0),
    }
    found = {name: torch.tensor(getattr(model.fit(x, y), predict)(test_x))[None] for name, model in singles.items()}
    return found | {name: sd.metrics.member_predictions(model.fit(x, y), test_x) for name, model in ensembles.items()}


def mc_dropout(task: str, x: np.ndarray, y: np.ndarray, test_x: np.ndarray, members: int, steps: int) -> Tensor:
    torch.manual_seed(0)
    classifies = task == "classification"
    inputs, test_inputs = torch.tensor(x).float(), torch.tensor(test_x).float()
    targets = torch.tensor(y) if classifies else torch.tensor((y - y.mean()) / y.std()).float()[:, None]
    outputs = int(y.max()) + 1 if classifies else 1
    model = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), sd.Dropout(0.5), nn.Linear(64, outputs))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(steps):
        optimiser.zero_grad()
        (F.cross_entropy if classifies else F.mse_loss)(model(inputs), targets).backward()
        optimiser.step()
    samples = sd.MonteCarlo(model, samples=members, seed=0).sample(test_inputs)
    return samples.softmax(2) if classifies else samples[..., 0] * y.std() + y.mean()


def compare(task: str, methods: dict[str, Tensor], y: np.ndarray, first: int, axes) -> dict[str, tuple[float, float]]:
    """Print a table and draw a panel. Returns each ensemble's measured and predicted error with all its members."""
    _, title, measure = DATA[task]
    digits = 4 if task == "classification" else 0
    print(f"\n{title}: {measure} on {len(y)} test examples; rho and the prediction come from {first} members")
    columns = ["members", "one member", "rho", "measured", "predicted", "floor", "floor + 10%", "wrong"]
    print(" " * 17 + "".join(f"{column:>12}" for column in columns[: 8 if task == "classification" else 7]))
    errors, styles = {}, iter([":", "-."])
    for name, members in methods.items():
        curves = sd.metrics.member_curves(members, y, task=task, orders=10)
        error = curves.squared_error[-1].item()
        if len(members) == 1:
            cells = [1, "", "", f"{error:.{digits}f}", "", "", ""]
            axes.axhline(error, color="0.3", linestyle=next(styles), linewidth=1, label=name)
        else:
            law = sd.metrics.member_correlation(members[:first], y, task=task)
            predicted = [law.error_at(count) for count in range(1, len(members) + 1)]
            errors[name] = error, predicted[-1]
            shown = [f"{value:.{digits}f}" for value in (law.member_error, error, predicted[-1], law.floor)]
            needed = law.members_for(1.1 * law.floor)
            cells = [len(members), shown[0], f"{law.correlation:.2f}", *shown[1:], f"B = {needed}"]
            (line,) = axes.plot(curves.members, curves.squared_error, label=name)
            axes.plot(curves.members, predicted, color=line.get_color(), linestyle="--", linewidth=1)
        if curves.accuracy is not None:
            cells.append(f"{1 - curves.accuracy[-1]:.1%}")
        print(f"{name:17}" + "".join(f"{cell:>12}" for cell in cells))
    axes.plot([], [], color="0.3", linestyle="--", linewidth=1, label=f"predicted from {first} members")
    axes.set(title=f"{title} ({task})", xlabel="members", ylabel=f"test {measure}", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    return errors


def main(argv: list[str] | None = None) -> dict[str, dict[str, tuple[float, float]]]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--members", type=int, default=100)
    parser.add_argument("--first", type=int, default=10, help="members from which the correlation is measured")
    parser.add_argument("--steps", type=int, default=200, help="of the network's training")
    parser.add_argument("--output", type=Path, default=Path("ensembles.png"))
    args = parser.parse_args(argv)
    if not 2 <= args.first <= args.members:
        parser.error(f"--first must be from 2 to --members ({args.members}), got {args.first}")

    figure, results = Figure(figsize=(11, 4.5), layout="constrained"), {}
    for task, axes in zip(DATA, figure.subplots(1, 2), strict=True):
        x, test_x, y, test_y = model_selection.train_test_split(*DATA[task][0](return_X_y=True), random_state=0)
        scaler = preprocessing.StandardScaler().fit(x)
        x, test_x = scaler.transform(x), scaler.transform(test_x)
        methods = trees_and_lines(task, x, y, test_x, args.members)
        methods["MC dropout"] = mc_dropout(task, x, y, test_x, args.members, args.steps)
        results[task] = compare(task, methods, test_y, args.first, axes)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False, fontsize=9)
    figure.savefig(args.output, dpi=120)
    print(f"\nwrote {args.output}")
    return results


if __name__ == "__main__":
    main()

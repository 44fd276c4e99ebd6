"""The least certain examples of a report, as pictures or text."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import matplotlib.image
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _tree
from ..._tree import Inputs, Tree
from ...mc import Prediction
from ...metrics._inputs import PADDING, by_class

_SHOWN, _SHOWN_MAPS = 12, 6
_SIDE = 192  # of a picture, at most
_CHARACTERS, _TOKENS = 400, 128
_COLOURS = torch.tensor([(0.0, 0.0, 0.0), *(matplotlib.colormaps["tab10"](number)[:3] for number in range(10))])


class Tokenizer(Protocol):
    def decode(self, ids: list[int], /, skip_special_tokens: bool = ...) -> str: ...


class Example(NamedTuple):
    number: int
    score: float  # its mean entropy or standard deviation; infinite if its prediction is not finite
    caption: list[str]
    pictures: dict[str, str]  # data URIs, by what they show
    text: str
    tokens: list[tuple[str, float, str]]  # each with its share of the largest entropy, and a remark if it is wrong


class Gallery:
    """Keeps the examples with the highest mean entropy or, for regression, standard deviation."""

    def __init__(self, classes: Sequence[str], tokenizer: Tokenizer | None) -> None:
        self.examples: list[Example] = []
        self._classes, self._tokenizer = classes, tokenizer

    def name(self, label: float) -> str:
        return self._classes[int(label)] if 0 <= label < len(self._classes) else str(int(label))

    def add(self, first: int, batch: Tree, inputs: Inputs, prediction: Prediction, labels: Tensor) -> None:
        if prediction.entropy is None:
            best, spread, real = prediction.mean, prediction._total_variance().sqrt(), torch.ones_like(labels).bool()
        else:
            probs, axis = by_class("the prediction", prediction)
            (confidence, best), spread = probs.max(axis), prediction.entropy
            real = (confidence != 0) & (labels != PADDING)
        totals, counts = (x[..., None].flatten(1).sum(1) for x in (spread.where(real, 0), real))
        scores = (totals / counts.clamp_min(1)).nan_to_num(math.inf, math.inf)
        image = next((x for x in _tree.leaves(inputs, Tensor) if x.is_floating_point() and x.dim() > 3), None)
        ids = next((x for x in _tree.leaves(inputs, Tensor) if not x.is_floating_point() and x.dim() == 2), None)
        ids = batch.get("input_ids", ids) if isinstance(batch, Mapping) else ids
        is_map = image is not None and spread.dim() >= image.dim() - 1
        most = _SHOWN_MAPS if is_map else _SHOWN
        for row in scores.argsort(descending=True, stable=True)[:most].tolist():
            if len(self.examples) == most and scores[row] <= self.examples[-1].score:
                break
            caption, pictures, tokens = [], {}, []
            own = labels[row].squeeze(), best[row].squeeze(), spread[row].squeeze()
            if not own[0].dim() and prediction.entropy is None:
                caption = [f"target {own[0]:.4g}", f"predicted {own[1]:.4g}"]
            elif not own[0].dim():
                caption = [
                    f"is {self.name(float(own[0]))}",
                    f"predicted {self.name(float(own[1]))}, {float(confidence[row]):.0%}",
                ]
            if image is not None:
                maps = (labels[row], best[row], spread[row]) if is_map else ()
                pictures = _pictures(
                    image[row].detach().as_subclass(Tensor).cpu().float(), maps, prediction.entropy is None
                )
            text = _text(batch, row, len(scores))
            if (
                ids is not None
                and self._tokenizer is not None
                and spread.shape == ids.shape
                and prediction.entropy is not None
            ):
                top, decode = math.log(probs.shape[axis]), self._tokenizer.decode
                for at in (confidence[row] != 0).nonzero()[:_TOKENS, 0].tolist():
                    label, said = float(labels[row, at]), float(best[row, at])
                    remark = (
                        f"is {self.name(label)}, predicted {self.name(said)}" if label not in (said, PADDING) else ""
                    )
                    tokens.append((decode([int(ids[row, at])]), float(spread[row, at].nan_to_num(top)) / top, remark))
            elif ids is not None and self._tokenizer is not None:
                text = self._tokenizer.decode(ids[row].tolist(), skip_special_tokens=True)
            text = text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "\N{HORIZONTAL ELLIPSIS}"
            example = Example(first + row, float(scores[row]), caption, pictures, "" if tokens else text, tokens)
            self.examples = sorted([*self.examples, example], key=lambda each: -each.score)[:most]


def _text(batch: Tree, row: int, rows: int) -> str:
    """From the first part of the batch that has a string for each example: its text, or a file's name."""
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (tuple, list)) else ()
    lists = (part for part in parts if isinstance(part, (tuple, list)) and len(part) == rows)
    return next((" ".join(part[row].split()) for part in lists if isinstance(part[row], str)), "")


def _pictures(image: Tensor, maps: Sequence[Tensor], regression: bool) -> dict[str, str]:
    """Of the labels, the prediction and its spread, each shows the least certain channel and slice."""
    if maps and maps[2].dim() == image.dim():
        maps = [x[maps[2].flatten(1).nansum(1).argmax()] for x in maps]
    if image.dim() == 4:
        depth = (int(maps[2].nansum((0, 1)).argmax()) + 0.5) / maps[2].shape[2] if maps else 0.5
        image, *maps = (x[..., int(depth * x.shape[-1])] for x in (image, *maps))
    pictures = {"input": _stretched(image if len(image) == 3 else image[:1].expand(3, -1, -1))}
    if maps and regression:
        both = _stretched(torch.stack([maps[0].float(), maps[1].float()]))[:, None].expand(-1, 3, -1, -1)
        pictures |= {"target": both[0], "predicted": both[1]}
    elif maps:
        for name, x in zip(("labels", "predicted"), maps, strict=False):
            pictures[name] = _COLOURS[((x.long() - 1) % 10 + 1) * (x > 0)].movedim(-1, 0)
    if maps:
        heat = matplotlib.colormaps["inferno"](_stretched(maps[2].float(), 0).numpy())
        pictures["spread" if regression else "entropy"] = torch.from_numpy(heat[..., :3]).movedim(-1, 0)
    return {name: _png(x) for name, x in pictures.items()}


def _stretched(x: Tensor, low: float | None = None) -> Tensor:
    x = x.nan_to_num(0, 0, 0)
    x = x - (x.min() if low is None else low)
    return x / x.max().clamp_min(1e-30)


def _png(picture: Tensor) -> str:
    if (scale := _SIDE / max(picture.shape[1:])) < 1:
        picture = F.adaptive_avg_pool2d(
            picture, (math.ceil(scale * picture.shape[1]), math.ceil(scale * picture.shape[2]))
        )
    file = io.BytesIO()
    pixels = (255 * picture.clamp(0, 1)).round().byte().movedim(0, -1).contiguous().numpy()
    matplotlib.image.imsave(file, pixels, format="png", origin="upper")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

"""What `tune` found, and how it prints."""

import dataclasses
import math
from collections.abc import Sequence

from .._monte_carlo import MonteCarlo
from .candidate import Dropout

_WINNER = "The winner (*), with its temperature fitted again on all the examples:"


@dataclasses.dataclass(frozen=True)
class Row:
    """One way to predict, measured on `examples` examples."""

    name: str
    dropout: Dropout | None  # its `kind`, `p` and `where`
    temperature: float
    cost: float  # multiply-adds, in plain passes
    gain: float  # temperature scaling's NLL on the same examples, less this one's
    gain_error: float  # the standard error of that
    examples: int
    accuracy: float
    nll: float
    ece: float
    auroc: float  # of the entropy as a sign of an error; NaN if none is wrong, or all are


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `tune`. Printing it shows the table.

    Attributes:
        predictor: the winner, on a copy of the model, with its temperature fitted on all the examples.
        code: one line that rebuilds it from `model`, which that line changes in place.
        plain, scaled, winner: one pass, that with a temperature, and the winner, on the examples that chose nothing.
        finalists: the winner and its last rivals, on those examples.
        dropped: the other candidates, on the examples that each had seen.
    """

    predictor: MonteCarlo
    code: str
    plain: Row
    scaled: Row
    winner: Row
    finalists: tuple[Row, ...]
    dropped: tuple[Row, ...]

    @property
    def helps(self) -> bool:
        """Whether the winner's NLL is below temperature scaling's by two standard errors, and by 0.001."""
        return self.winner.gain > max(2 * self.winner.gain_error, 0.001)

    def __repr__(self) -> str:
        final = (self.plain, self.scaled, *self.finalists)
        width = max(len(row.name) for row in (*final, *self.dropped, dataclasses.replace(self.plain, name=" " * 13)))
        tables = [self._table("Dropped early", self.dropped, width), self._table("Held out", final, width)]
        gain = f"{self.winner.gain:.3f} +- {self.winner.gain_error:.3f}"
        verdict = (
            f"Dropout helps: it gains {gain} in NLL over temperature scaling."
            if self.helps
            else f"Dropout does not help here: it gains {gain} in NLL over temperature scaling, which takes one pass."
        )
        legend = "Gain: in NLL, over temperature scaling. AUROC: of entropy, in finding errors. Cost: in plain passes."
        return "\n".join([*filter(None, tables), legend, verdict, _WINNER, self.code])

    def _table(self, title: str, rows: Sequence[Row], width: int) -> str:
        lines = [f"{title:{width + 2}}  examples  temperature  accuracy     NLL    gain     ECE  AUROC   cost"]
        for row in rows:
            auroc = "-" if math.isnan(row.auroc) else f"{row.auroc:.3f}"
            lines.append(
                f"{'*' if row is self.winner else ' '} {row.name:{width}}{row.examples:10}{row.temperature:13.2f}"
                f"{row.accuracy:10.1%}{row.nll:8.3f}{row.gain:+8.3f}{row.ece:8.1%}{auroc:>7}{row.cost:7.1f}"
            )
        return "\n".join([*lines, ""]) if rows else ""

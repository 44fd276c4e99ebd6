"""The times of one job, and a table of them."""

import dataclasses
import statistics
from collections.abc import Iterable

OURS = "ours"


@dataclasses.dataclass
class Row:
    job: str
    seconds: dict[str, list[float]]  # for each contender, one time a round
    yardsticks: tuple[str, ...] = ()  # contenders that do less than the job, as a copy does, and so are no peers
    notes: list[str] = dataclasses.field(default_factory=list)

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def spread(self, name: str) -> float | None:
        """The interquartile range over the median."""
        if len(self.seconds[name]) < 2:
            return None
        low, _, high = statistics.quantiles(self.seconds[name], method="inclusive")
        return (high - low) / self.median(name)

    def ratio(self, name: str) -> float:
        """Above 1, ours is faster."""
        return self.median(name) / self.median(OURS)

    def peers(self) -> list[str]:
        """The fastest first."""
        return sorted(set(self.seconds) - {OURS, *self.yardsticks}, key=self.median)


def table(rows: Iterable[Row]) -> str:
    """Markdown, with a line for each contender."""
    lines = [("Job", "Contender", "Median, ms", "Spread", "Rounds", "Time over ours")]
    notes = []
    for row in rows:
        peers = row.peers()
        for name in (OURS, *peers, *row.yardsticks):
            label = f"{name} (best peer)" if name in peers[:1] else name
            spread = "" if row.spread(name) is None else f"{row.spread(name):.0%}"
            figures = (f"{1e3 * row.median(name):.3f}", spread, str(len(row.seconds[name])), f"{row.ratio(name):.2f}")
            lines.append((row.job if name == OURS else "", label, *figures))
        notes += [f"- {row.job}: {note}" for note in row.notes]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = [[cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines]
    cells.insert(1, ["-" * width for width in widths])
    legend = "The spread is the interquartile range over the median. Above 1 in the last column, ours is faster."
    return "\n".join([*(f"| {' | '.join(line)} |" for line in cells), "", legend, *notes])

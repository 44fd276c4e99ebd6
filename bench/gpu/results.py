"""The results file. Stages leave their findings in a scratch folder as they go, and it is made from those."""

import collections
import json
from pathlib import Path
from typing import Any

from ..report import Row, table
from .stages import PASSED, Stage

_LOG_TAIL = 6000  # characters


def write_json(path: Path, value: Any) -> None:
    """A reader never sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value, indent=1))
    draft.replace(path)


class Results:
    def __init__(self, path: Path, scratch: Path, header: dict[str, Any]) -> None:
        self._path, self._scratch = path, scratch
        self._content: dict[str, Any] = {**header, "finished": False, "stages": {}}
        self._write()

    def add(self, stage: Stage) -> None:
        log = stage.process.log.read_text(errors="replace")[-_LOG_TAIL:]
        self._content["stages"][stage.name] = {"status": stage.status, "seconds": round(stage.seconds, 1), "log": log}
        print(f"{stage.name}: {stage.status} ({stage.seconds:.0f} s)", flush=True)
        self._write()

    def finish(self) -> bool:
        """Print a summary, and return whether every stage and test passed."""
        self._content["finished"] = True
        self._write()
        content = self._content
        problems = [f"{name}: {s['status']}" for name, s in content["stages"].items() if s["status"] != PASSED]
        problems += [f"{name}: {test['outcome']}" for name, test in content["tests"]["problems"].items()]
        counts = ", ".join(f"{count} {outcome}" for outcome, count in content["tests"]["counts"].items())
        print(*problems, content["machine"].get("report", ""), table(self._rows()), sep="\n")
        print(f"\nTests: {counts or 'none ran'}. Problems: {len(problems)}. Results: {self._path}")
        return not problems

    def _read(self, pattern: str) -> list[Any]:
        return [json.loads(path.read_text()) for path in sorted(self._scratch.glob(pattern))]

    def _rows(self) -> list[Row]:
        return [Row(**row) for row in self._read("rows/*.json")]

    def _write(self) -> None:
        tests = {name: {"outcome": "not run"} for names in self._read("collected/*.json") for name in names}
        tests |= {test.pop("name"): test for test in self._read("tests/*.json")}
        self._content |= {
            "machine": next(iter(self._read("machine.json")), {}),
            "tests": {
                "counts": collections.Counter(test["outcome"] for test in tests.values()),
                "problems": {name: test for name, test in tests.items() if test["outcome"] not in (PASSED, "skipped")},
                "skipped": {name: test["detail"] for name, test in tests.items() if test["outcome"] == "skipped"},
            },
            "benchmarks": [
                vars(row) | {"time_over_ours": {name: row.ratio(name) for name in row.seconds}} for row in self._rows()
            ],
            "routes": [
                {key: route[key] for key in ("kind", "route", "seconds")} for route in self._read("routes/*.json")
            ],
        }
        write_json(self._path, self._content)

"""Reads what train writes in its --out folder."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from .console import printable, refuse

VALUES = ("loss", "grad_norm", "lr", "val_loss")  # these must match for two runs to be equal
COUNTERS = ("tokens", "tokens_per_s", "time")
BY_POSITION, COUNTS = "val_loss_by_position", "val_targets_by_position"


class Step(NamedTuple):
    number: int
    values: dict[str, float]
    bins: list[float]  # a validation's loss by position; NaN for an empty bin
    counts: list[float]  # the targets in each bin, if the log has them
    sets: list[tuple[str, "Step"]]  # the name of each validation set, and its own figures

    def apart(self) -> list[tuple[str, "Step"]]:
        return [(printable(name), one) for name, one in self.sets if len(self.sets) > 1]


class Run(NamedTuple):
    folder: Path
    log: dict[int, Step]  # in the order of the steps
    settings: dict[str, Any] | None  # None without a run.json

    def curve(self, key: str) -> dict[int, float]:
        return {n: step.values[key] for n, step in self.log.items() if key in step.values}

    def weights(self) -> dict[int, Path]:
        """The file of each checkpoint, by its step."""
        found = {p.parent.name[5:]: p for p in self.folder.glob("step-*/*model.safetensors")}
        return {int(step): path for step, path in found.items() if step.isdecimal()}

    def last_validation(self) -> Step | None:
        return next((step for step in reversed(self.log.values()) if step.bins), None)


def number(value: Any) -> float:
    return math.nan if value is None else float(value + 0)  # train logs a NaN as null


def step_of(entry: Any) -> Step:
    values = {key: number(entry[key]) for key in VALUES + COUNTERS if key in entry}
    bins, counts = ([*map(number, entry.get(k, []))] for k in (BY_POSITION, COUNTS))
    sets = [{f"val_{k}": x for k, x in one.items()} for one in entry.get("val_sets", [])]
    named = [(one["val_data"], step_of(one)) for one in sets]
    return Step(int(entry.get("step", 0)), values, bins, counts, named)


def parse_line(line: str, place: str) -> Step:
    try:
        entry = json.loads(line)
        step, has_loss = entry["step"], "loss" in entry or "val_loss" in entry
        if step % 1 or not 0 <= step < 1 << 63 or not has_loss:
            raise ValueError
        if entry.get("loss", 0) is None and entry.get("grad_norm") == 0:
            del entry["loss"]  # the step had no targets
        return step_of(entry)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        refuse(
            f"{place} is not one whole JSON object with a whole number as its step, and a loss; "
            "each value must be a number, and one by position must be a list of them"
        )


def read_run(folder: Path) -> Run:
    log: dict[int, Step] = {}
    path = folder / "log.jsonl"
    try:
        for count, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
            if line.strip():
                step = parse_line(line, place := f"line {count} of {path}")
                if log.setdefault(step.number, step) is not step:
                    refuse(f"{place} repeats step {step.number}; a log has each step once")
        path = folder / "run.json"
        settings = {**json.loads(path.read_bytes())} if path.exists() else None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        refuse(f"cannot read {path} as JSON in UTF-8 ({error}); name a folder of train --out")
    return Run(folder, dict(sorted(log.items())), settings)

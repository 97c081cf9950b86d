"""How runs differ from the first of their group."""

import filecmp
import json
import math
import os
from pathlib import Path

from .console import printable, refuse
from .logs import BY_POSITION, VALUES, Run, Step


def gaps(first: Step, other: Step) -> dict[str, float]:
    """Runs may validate at different steps, but any other value that one lacks is a difference."""
    a, b = first.values, other.values
    keys = [k for k in VALUES if (k in a and k in b) or (k != "val_loss" and (k in a or k in b))]
    found = {key: abs(a.get(key, math.nan) - b.get(key, math.nan)) for key in keys}
    if first.bins and other.bins:  # as text, NaN equals NaN
        ours, theirs = (str([s.bins, *(x.bins for _, x in s.apart())]) for s in (first, other))
        found[BY_POSITION] = ours != theirs
    return {key: math.inf if math.isnan(gap) else gap for key, gap in found.items()}


def find_mismatch(first: Run, other: Run) -> str:
    for run in (other, first):
        if not run.log:
            return f"the log of {printable(run.folder)} is empty"
        for step in run.log.values():
            if not all(math.isfinite(step.values.get(key, 0)) for key in VALUES):
                return f"step {step.number} of {printable(run.folder)} is not finite"
    if len(first.log) != len(other.log):
        return f"{len(other.log)} steps, not {len(first.log)}"
    missing = first.log.keys() - other.log.keys()
    return f"it has no step {min(missing)}" if missing else ""


def weights_differ(first: Run, other: Run) -> str:
    """Compares the last checkpoint that both runs have, since no log shows the last update."""
    ours, theirs = first.weights(), other.weights()
    step = max(ours.keys() & theirs.keys(), default=0)
    try:
        if not step or filecmp.cmp(ours[step], theirs[step], shallow=False):
            return ""
    except OSError as error:
        refuse(f"cannot read {printable(error.filename)}: {error.strerror}")
    return f"step {step} (weights)"


class Comparison:
    def __init__(self, first: Run, other: Run, tolerance: float | None) -> None:
        self.loss_gaps: dict[int, float] = {}  # at the steps that both runs have
        self.largest_loss_gap = self.largest_norm_gap = 0.0  # the latter is relative
        self.first_difference = ""  # a step and its values that differ
        for step in sorted(first.log.keys() & other.log.keys()):
            found = gaps(first.log[step], other.log[step])
            losses = [found[key] for key in ("loss", "val_loss") if key in found]
            if losses or "lr" not in found:  # else neither step had any targets
                self.loss_gaps[step] = losses[0] if losses else math.inf
            self.largest_loss_gap = max([self.largest_loss_gap, *losses])
            if found.get("grad_norm"):
                norm = first.log[step].values.get("grad_norm", 0)
                relative = found["grad_norm"] / norm if 0 < norm < math.inf else math.inf
                self.largest_norm_gap = max(self.largest_norm_gap, relative)
            if any(found.values()) and not self.first_difference:
                self.first_difference = f"step {step} ({', '.join(k for k in found if found[k])})"
        mismatch = find_mismatch(first, other)  # which no tolerance allows
        if not (mismatch or self.first_difference):
            self.first_difference = weights_differ(first, other)
        self.identical = not mismatch and not self.first_difference
        close = not mismatch and tolerance is not None and self.largest_loss_gap <= tolerance
        self.agrees = self.identical or close
        inexact = f"within {tolerance:g}" if close else f"differs: {mismatch}".removesuffix(": ")
        self.verdict = "identical" if self.identical else inexact


def changed_settings(first: Run, other: Run) -> str:
    if first.settings is None or other.settings is None:
        return f"unknown, since {(other if first.settings else first).folder} has no run.json"
    old, new = first.settings, other.settings
    keys = [key for key in old | new if key not in ("out", "given", "directory", "val_sets")]
    changed = [key for key in keys if old.get(key) != new.get(key)]
    return ", ".join(f"{k} {json.dumps(old.get(k))} -> {json.dumps(new.get(k))}" for k in changed)


class Group:
    """Some runs, and how each after the first compares with the first."""

    def __init__(self, runs: list[Run], tolerance: float | None) -> None:
        self.runs, self.tolerance = runs, tolerance
        self.comparisons = [Comparison(runs[0], run, tolerance) for run in runs[1:]]
        self.parent = os.path.commonpath([Path(os.path.abspath(r.folder)).parent for r in runs])
        self.names = [printable(os.path.relpath(run.folder, self.parent)) for run in runs]

    def summary(self) -> str:
        largest, count = max(c.largest_loss_gap for c in self.comparisons), len(self.runs[0].log)
        if all(c.identical for c in self.comparisons):
            return f"are identical at all {count} steps" if count > 1 else "are identical"
        if all(c.agrees for c in self.comparisons):
            return f"agree within {self.tolerance:g}"
        return f"differ by up to {largest:.2g} in loss" if 0 < largest < math.inf else "differ"

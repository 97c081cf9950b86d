"""Draws the validation split at random from the whole corpus. Copies of a record stay together."""

import itertools
import math
import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .documents import Documents
from .faults import InputError

STRETCHES = 4  # of long texts, validation takes about this many ends
WHOLE_TOKENS = 1 << 16  # a text this short stays whole, unless it is much of the corpus
SCRAMBLE = np.uint32(0x9E3779B1)  # odd, so that different checksums stay different


def ends_of_long_texts(documents: Documents, long: list[int], fraction: float) -> dict[int, int]:
    copies: dict[tuple[int, int], list[int]] = {}
    for n in long:
        copies.setdefault((documents.record(n).length, documents.checksums[n]), []).append(n)
    held: dict[int, int] = {}
    owed = share = fraction * sum(documents.record(n).length for n in long)
    for (length, _), group in random.Random(0).sample([*copies.items()], len(copies)):
        if owed > 0:
            end = math.ceil(max(fraction * length, min(share / STRETCHES, owed) / len(group)))
            held |= dict.fromkeys(group, end)
            owed -= end * len(group)
    return held


def shuffled_copies(documents: Documents) -> Iterator[NDArray[np.intp]]:
    """The order of the checksums is a random one, in which copies are neighbours."""
    keys = np.frombuffer(documents.checksums, np.uint32) * SCRAMBLE
    order = np.argsort(keys, kind="stable")
    keys.sort()
    start = 0
    while start < len(keys):
        end = int(keys.searchsorted(keys[start], "right"))
        yield order[start:end]
        start = end


def whole_records(documents: Documents, long: set[int], owed: float, wanted: bool) -> list[int]:
    """About `owed` tokens of the records that are not long. If any are `wanted`, at least one."""
    held: list[int] = []
    groups = (group for group in shuffled_copies(documents) if group[0] not in long)
    drawn = []
    for group in groups:
        length = documents.record(group[0]).length
        if owed <= 0 or len(group) == documents.count:
            break
        if length * len(group) <= 2 * owed:
            held += group.tolist()
            owed -= length * len(group)
        else:
            drawn.append(group)
            owed -= length  # so that short records are no likelier than long ones
    if wanted and drawn and not held:
        some = [*drawn, *itertools.islice(groups, 4)]
        held = min(some, key=lambda g: len(g) * documents.record(g[0]).length).tolist()
    return [n for n in held if n not in long]


def hold_out(documents: Documents, fraction: float, notes: set[str]) -> dict[int, int]:
    """How many tokens validation takes of some records: all, or only the end of a long text.
    They come in random order, since train measures only the first windows."""
    if not fraction:
        return {}
    total = documents.total
    limit = int(max(fraction * total / STRETCHES, min(WHOLE_TOKENS, total / 8)))
    over = np.flatnonzero(np.diff(np.frombuffer(documents.bounds, np.int64)) > limit).tolist()
    long = [n for n in over if documents.is_text[n]]
    held = ends_of_long_texts(documents, long, fraction)
    owed = fraction * (total - sum(documents.record(n).length for n in long))
    held |= {
        n: documents.record(n).length for n in whole_records(documents, {*long}, owed, not held)
    }
    if sum(held.values()) >= total - len(long):
        raise InputError(f"--val-fraction {fraction} leaves nothing to train on; lower it to 0")
    if not held:
        notes.add("nothing is held out, since the corpus is one record or copies of one")
    return dict(random.Random(0).sample([*held.items()], len(held)))

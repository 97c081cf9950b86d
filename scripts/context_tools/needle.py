"""Hides a key in a text, asks for it at the end, and maps the key's loss by length and depth."""

import io
import json
import logging
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from . import adapters
from .console import Parser, printable, refuse
from .corpus import rows_or_text, text_chunks
from .encoders import Encoder, HuggingFace
from .plots import plot_needles
from .prepare import length as token_count

LEAD, QUESTION = "\nThe pass key is ", "\nWhat is the pass key?"


def encoder_of(model: Path, base: Path | None = None) -> Encoder:
    if (model / adapters.CONFIG).exists() and not (model / "tokenizer.json").exists():
        model = adapters.find_base(model, base)
    if not any((model / name).exists() for name in ("config.json", adapters.CONFIG)):
        refuse(f"{model} has no config.json; give RUN/latest, or a folder that hf download made")
    if (model / "tokenizer.json").exists():
        return HuggingFace(str(model), None, True, set())
    if json.loads((model / "config.json").read_bytes())["vocab_size"] > 256:
        refuse(f"{model} has no tokenizer.json, and is no model of bytes; put one there")
    return Encoder(None)


def haystack(path: Path, encoder: Encoder, length: int) -> list[int]:
    tokens: list[int] = []
    with path.open("rb") as raw:
        if not isinstance(text := rows_or_text(raw, "text", set()), io.TextIOWrapper):
            refuse(f"--text {path} holds records; give one long, plain text")
        for chunk in text_chunks(text):
            if len(tokens := tokens + encoder.encode([chunk])[0]) >= length:
                return tokens
    refuse(f"--text {path} has {len(tokens)} tokens, too few for {length}; give a longer one")


def window(encoder: Encoder, text: list[int], length: int, depth: float | None, key: int) -> Any:
    """All tokens but those of the last key are masked, as ~id. The control has no depth."""
    lead, said, question, end = encoder.encode([LEAD, f"{LEAD}{key}", QUESTION, ".\n"])
    start = [encoder.doc_token] * isinstance(encoder, HuggingFace)
    needle = [] if depth is None else said + end
    if (room := length - len(start + needle + question + said)) < 0:
        refuse(f"--lengths {length} cannot hold the key; give {length - room} or more")
    at = round((depth or 0) * room)
    tokens = np.array(start + text[:at] + needle + text[at:room] + question + said, np.int32)
    shared = sum(a == b for a, b in zip(lead, said, strict=False))  # the key may take the space
    return np.where(np.arange(length) < length - len(said) + shared, ~tokens, tokens)


def measure(args: Any, length: int, sets: dict[float | None, Any], scratch: Path) -> list[Any]:
    """Each depth is a validation set, with a window for each key."""
    flags: list[Any] = ["--init", args.model, "--steps", 0, "--seq-len", length]
    flags += ["--doc-token", "none", "--val-windows", args.keys, "--out", scratch]
    flags += ["--base", args.base] if args.base else []
    for depth, windows in sets.items():  # a window ends with the first token of the next
        flags += ["--val-data", scratch / ("control.npy" if depth is None else f"{depth:g}.npy")]
        np.save(flags[-1], np.concatenate([*windows, windows[0][:1]]))
    if status := subprocess.call([*args.command, *map(str, flags)]):
        raise SystemExit(status)  # train has said why
    found = zip(sets, json.loads((scratch / "log.jsonl").read_bytes())["val_sets"], strict=True)
    return [{"length": length, "depth": depth, "loss": one["loss"]} for depth, one in found]


def run(args: Any) -> None:
    encoder, cells = encoder_of(args.model, args.base), []
    keys = random.Random(0).sample(range(10_000, 100_000), args.keys)
    depths = [*np.linspace(0, 1, args.depths).tolist(), None]
    text = haystack(args.text, encoder, max(args.lengths))
    args.out.mkdir(parents=True, exist_ok=True)
    for length in args.lengths:
        sets = {d: [window(encoder, text, length, d, key) for key in keys] for d in depths}
        with tempfile.TemporaryDirectory(prefix=".", dir=args.out) as scratch:
            cells += measure(args, length, sets, Path(scratch))
        (args.out / "needle.json").write_text(json.dumps(cells, indent=1) + "\n")
        plot_needles(args.out / "needle.svg", cells, len(depths))


def main() -> None:
    def lengths(text: str) -> list[int]:
        return sorted({*map(token_count, text.split(","))})

    add = (parser := Parser(description=__doc__)).add_argument
    add("model", type=Path, metavar="MODEL", help="a folder for train --init")
    add("--base", type=Path, metavar="DIR", help="as for train, if MODEL is an adapter")
    add("--text", type=Path, required=True, metavar="FILE", help="to hide the key in")
    add("--lengths", type=lengths, required=True, help="in tokens, as in 4k,16k")
    add("--out", type=Path, required=True, metavar="DIR", help="for needle.json and needle.svg")
    add("--depths", type=int, default=5, metavar="N", help="from 0 to 1 (default: 5)")
    add("--keys", type=int, default=4, metavar="N", help="at each depth (default: 4)")
    add("command", nargs="+", metavar="-- COMMAND", help="such as mpirun -np 8 ./train")
    args = parser.parse_args()
    if min(args.depths, args.keys) < 1:
        refuse("--depths and --keys must be 1 or more")
    logging.disable(logging.WARNING)  # the libraries' remarks, such as that PyTorch is missing
    try:
        run(args)
    except Exception as error:  # each format's library has errors of its own
        refuse(error if isinstance(error, OSError) else f"cannot read --text or MODEL: {error}")
    print(f"Wrote {printable(args.out / 'needle.json')} and needle.svg")

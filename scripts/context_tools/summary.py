"""What prepare prints at its end: counts, an example, and a command that trains on the shards."""

import itertools
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np

from .console import ROOT, printable
from .documents import Documents
from .encoders import Encoder, HuggingFace
from .faults import Faults
from .shards import Shards

# Those that train --init reads.
FAMILIES = [
    "llama",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "smollm3",
    "granite",
    "granitemoehybrid",
]
USUAL_SEQ_LEN = 1024


def print_counts(flags: Namespace, kept: Documents, splits: list[Shards], faults: Faults) -> None:
    lengths, counts = np.array(sorted(kept.lengths.items())).T
    quartiles = lengths[np.searchsorted(4 * counts.cumsum(), np.arange(1, 5) * counts.sum())]
    print(f"documents: {counts.sum():,}, vocabulary: {splits[0].header.vocab:,}")
    print("tokens in a document: quartiles {:,} / {:,} / {:,}, longest {:,}".format(*quartiles))
    if kept.conversations:
        print(f"conversations: {kept.conversations:,}; {kept.several:,} became several documents")
    if faults.counts["labelled false"]:
        print(f"left out as labelled false: {faults.counts['labelled false']:,} records")
    train = splits[0]
    if (
        not flags.pack
        and train.count > 8 * train.header.pack > 0
        and train.padding > train.count / 3
    ):
        faults.notes.add(f"much of each run is padding; --pack {kept.longest[0]} holds all records")
    if flags.min_tokens:
        print(f"skipped as short: {kept.short:,} documents")
    if faults.skip:
        print("skipped as bad: {files:,} files, {records:,} records".format_map(faults.counts))
    for line in [f"  {x}" for x in faults.examples] + [f"note: {x}" for x in sorted(faults.notes)]:
        print(printable(line))
    for shards in splits:
        size = f"{shards.count:,} tokens"
        if pack := shards.header.pack:  # the last run is only padding, and no input
            size += f", {shards.targets / shards.count:.1%} of them targets"
            size += f"; runs are {1 - shards.padding / (shards.count - pack):.1%} full"
        print(f"{printable(flags.out / shards.folder.name)}: {size}")


def example(documents: Documents, encoder: Encoder, unserved: bool) -> str:
    """The start of the first conversation, or else of the first text."""
    start, length, is_text = documents.parts(documents.example, None)[0][0]
    stored = documents.read(start, min(length, 60) if is_text else length).tolist()[
        unserved or is_text :
    ]
    text = ""
    for is_target, group in itertools.islice(itertools.groupby(stored, lambda t: t >= 0), 4):
        ids = [max(token, ~token) for token in group]
        shown = " ... ".join(map(encoder.decode, [ids[:60], ids[-30:]] if ids[100:] else [ids]))
        text += f"[[{shown}]]" if is_target else shown
    return printable(text.replace("\n", "\\n"))


def path_argument(path: Path) -> str:
    return os.path.join(".", path) if str(path).startswith("-") else str(path)


def train_command(flags: Namespace, splits: list[Shards], encoder: Encoder) -> str:
    """Where --tokenizer is a model, the command starts from it."""
    in_checkout = "./train" if Path.cwd() == ROOT else str(ROOT / "train")
    fetch, command = "", [in_checkout if (ROOT / "train.c").exists() else "context-train"]
    if isinstance(encoder, HuggingFace) and encoder.files.model_type in FAMILIES:
        has_weights = any(encoder.files.folder.glob("model*.safetensors"))
        if not has_weights and not os.path.exists(flags.tokenizer):
            hf = Path(sys.executable).with_name("hf")  # it fills the same folder of the hub's cache
            download = ["download", flags.tokenizer, "--include", "model*.safetensors*"]
            fetch = f"{shlex.join([str(hf) if hf.exists() else 'hf', *download])} && "
        if fetch or has_weights:
            command += ["--init", path_argument(encoder.files.folder), "--lr", "1e-5"]
    for flag, shards in zip(("--data", "--val-data"), splits, strict=False):
        command += [flag, path_argument(flags.out / shards.folder.name)]
    names = itertools.chain(["run"], (f"run-{n}" for n in itertools.count(2)))
    out = next(flags.out / name for name in names if not os.path.lexists(flags.out / name))
    command += ["--out", path_argument(out)]
    pack, longest = splits[0].header.pack, min(shards.count for shards in splits) - 1
    if pack or longest < USUAL_SEQ_LEN:
        command += ["--seq-len", str(pack or longest)]
    return fetch + shlex.join([*command, "--doc-token", str(encoder.doc_token)])

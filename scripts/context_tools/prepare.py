"""Tokenizes texts and conversations into shards in DIR/train and DIR/val. A text file is one
document, and so is each record of JSON Lines, JSON, CSV, Parquet or Arrow."""

import contextlib
import io
import itertools
import logging
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from . import summary
from .console import Parser
from .corpus import read_items
from .documents import Documents
from .encoders import Encoder, HuggingFace
from .examples import Examples
from .faults import Faults, InputError, begin_publishing, reported
from .pieces import Piece, tokens_of
from .shards import Header, Shards
from .sources import find_files
from .validation import hold_out

LONGEST_PACK = 1 << 24  # train's longest --seq-len
TOKENIZER = ".tokenizer"  # beside the shards, and hidden from what reads a folder of data


def length(text: str) -> int:
    """As train reads --seq-len."""
    unit = {"k": 1 << 10, "m": 1 << 20}.get(text[-1:].lower())
    return int(text[:-1]) * unit if unit else int(text)


def parse_flags() -> Namespace:
    parser = Parser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a folder, a glob or a data set's name")
    add("--out", required=True, type=Path, metavar="DIR", help="a folder with no shards yet")
    add("--tokenizer", help="a model's name, folder or tokenizer.json (default: bytes)")
    add("--field", default="text", help="where a record has its text, messages or token ids")
    add("--split", default="train", help="the split of a data set to read (default: train)")
    add("--subset", help="the config of a data set that has several")
    add("--doc-token", metavar="ID|NAME", help="starts each document (default: the tokenizer's)")
    add("--val-fraction", type=float, default=0.01, help="the share for DIR/val (default: 0.01)")
    add("--literal", action="store_true", help="keep the names of special tokens as plain text")
    add("--skip-bad", action="store_true", help="skip and count unreadable files and records")
    add("--min-tokens", type=int, default=0, metavar="N", help="skip documents of fewer tokens")
    add(
        "--pack",
        type=length,
        metavar="T",
        help="the length of packed runs (default: only for conversations, and long enough for all)",
    )
    flags = parser.parse_intermixed_args()
    if not 0 <= flags.val_fraction < 1:
        parser.error(f"--val-fraction is {flags.val_fraction}, but must be from 0 to below 1")
    if flags.min_tokens < 0:
        parser.error(f"--min-tokens is {flags.min_tokens}, but must be 0 or more")
    if flags.pack is not None and not 2 <= flags.pack <= LONGEST_PACK:
        parser.error(f"--pack is {flags.pack}, but must be from 2 to 16M")
    return flags


@contextlib.contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """What is written here appears in `out` on success, and nowhere otherwise."""
    staging = out / ".partial"  # if it is there, another run is still going or was killed
    for old in filter(os.path.lexists, (out / "train", out / "val", staging)):
        raise InputError(f"--out already holds {old}; remove it, or choose another folder")
    new_folders = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from None
    try:
        yield staging
        begin_publishing(staging)
        shutil.rmtree(out / TOKENIZER, ignore_errors=True)  # that of shards which are gone
        for part in sorted(staging.iterdir(), key=lambda part: part.name == "train"):
            part.rename(out / part.name)  # train goes last, and marks a whole result
    finally:
        shutil.rmtree(staging)
        with contextlib.suppress(OSError):  # only empty ones go
            for folder in new_folders:
                folder.rmdir()


def check_fits(length: int, pack: int | None) -> None:
    if length > LONGEST_PACK:
        raise InputError("the conversation is longer than train's longest --seq-len, 16M")
    if pack and length > pack:
        raise InputError(f"the conversation is longer than a run; give --pack {length} or more")


def tokenize(into: Documents, flags: Namespace, examples: Examples, faults: Faults) -> None:
    files = find_files(flags, faults.notes)
    with contextlib.closing(read_items(files, flags.field, faults)) as items:
        for kind, group in cast(Any, itertools.groupby(items, type)):
            if kind is Piece:
                into.add_texts(tokens_of(group, examples.encoder))
                continue
            for record in group:
                examples.require(record)
                with faults.caught("records", record.where):
                    documents = examples.encode(record)
                    check_fits(max(map(len, documents)), flags.pack if faults.skip else None)
                    into.add_conversation(documents, record.where)
    with faults.caught("records", into.longest[1]):  # only now is a length known that suits all
        check_fits(into.longest[0], flags.pack)
    if not into.count:
        causes = ["lower --min-tokens"] if into.short else faults.examples
        usual = "all are labelled false" if faults.counts["labelled false"] else "it has no text"
        why = [*causes, usual][0]
        raise InputError(f"no document is left of {' '.join(flags.inputs):.200}: {why}")


def run_length(documents: Documents, asked: int | None, notes: set[str]) -> int:
    """Conversations are always packed, since a window that cuts one would lose its answers."""
    if asked or not documents.conversations:
        return asked or 0
    needs = sorted(documents.needs)
    held = itertools.accumulate(map(documents.needs.__getitem__, needs))
    usual = next(n for n, k in zip(needs, held, strict=True) if k >= 0.99 * documents.conversations)
    length, enough = (1 << (n - 1).bit_length() for n in (needs[-1], usual))
    if documents.conversations < documents.count:
        raise InputError(
            "the corpus has texts and conversations, and packing cuts longer texts; give --pack "
            f"{length} or more, the length that you will train at"
        )
    if enough <= length // 4:
        notes.add(f"99% of the conversations would fit shorter runs: --pack {enough} --skip-bad")
    return length


def prepare(flags: Namespace) -> None:
    faults = Faults(flags.skip_bad)
    with staging_folder(flags.out) as staging, tempfile.TemporaryFile(dir=staging) as scratch:
        if flags.tokenizer in (None, "bytes"):
            encoder = Encoder(flags.doc_token)
        else:
            encoder = HuggingFace(flags.tokenizer, flags.doc_token, flags.literal, faults.notes)
        documents = Documents(scratch, encoder, flags.min_tokens)
        examples = Examples(encoder, flags, faults.notes)
        tokenize(documents, flags, examples, faults)
        pack = run_length(documents, flags.pack, faults.notes)
        if isinstance(encoder, HuggingFace):
            ends = sorted(examples.answer_ends) if documents.conversations else None
            encoder.save(staging / TOKENIZER, ends)

        held = hold_out(documents, flags.val_fraction, faults.notes)
        layout = pack, documents.longest[0], examples.unserved_doc_token
        header = Header(encoder.vocab, encoder.doc_token, encoder.fingerprint, *layout)
        training = (d for n in range(documents.count) for d in documents.parts(n, held.get(n))[0])
        splits = [Shards(staging / "train", header, training, documents)]
        if held:
            validation = (d for n in held for d in documents.parts(n, held[n])[1])
            splits.append(Shards(staging / "val", header, validation, documents))
        example = summary.example(documents, encoder, header.unserved_doc_token)
    summary.print_counts(flags, documents, splits, faults)
    print(f"example, with its [[targets]]: {example}")
    print(f"train with: {summary.train_command(flags, splits, encoder)}")


def main() -> None:
    flags = parse_flags()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # as names came in
    logging.disable(logging.WARNING)  # the libraries' remarks, such as that PyTorch is missing
    with reported(flags.out, "no shards were kept"):
        prepare(flags)

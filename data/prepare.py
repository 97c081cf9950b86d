#!/usr/bin/env python3
"""Tokenizes text and JSON Lines, plain or gzipped, into shards in DIR/train and DIR/val.
A text file is one document, and JSON Lines has one on each line."""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from corpus import InputError, Piece, find_files, read_pieces

BATCH_CHARS = 1 << 20  # tokenized together, on all cores
WHOLE_DOCUMENT_TOKENS = 1 << 16  # how far the validation split moves to keep a document whole


def stop(status: int, message: object) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


try:
    from encoders import Encoder
    from shards import Shards
    from tqdm import tqdm
except ModuleNotFoundError:
    PYTHON = Path(__file__).resolve().parent.parent / "scripts/python"
    os.execv(PYTHON, [PYTHON, "numpy,tokenizers,tqdm", *sys.argv])


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        stop(2, f"{message}; see {self.prog} --help")


def parse_flags() -> argparse.Namespace:
    parser = Parser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a glob")
    add("--out", required=True, type=Path, metavar="DIR", help="a folder with no shards yet")
    add(
        "--tokenizer",
        default="bytes",
        metavar="NAME|FILE|bytes",
        help="a model's name on Hugging Face, its folder or its tokenizer.json (default: bytes)",
    )
    add("--field", default="text", help="where JSON Lines has the text (default: text)")
    add(
        "--doc-token",
        metavar="ID|NAME",
        help="goes before each document (default: the tokenizer's own; 255 for bytes)",
    )
    add(
        "--val-fraction",
        type=float,
        default=0.01,
        metavar="X",
        help="the share of tokens, from the end, for DIR/val; 0 for none (default: 0.01)",
    )
    flags = parser.parse_intermixed_args()
    if not 0 <= flags.val_fraction < 1:
        parser.error(f"--val-fraction is {flags.val_fraction}, but must be from 0 to below 1")
    return flags


@contextlib.contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """What is written here appears in `out` on success, and nowhere otherwise."""
    for split in (out / "train", out / "val"):
        if os.path.lexists(split):
            raise InputError(f"--out already holds {split}; remove it, or choose another folder")
    staging = out / ".partial"
    if staging.exists():
        raise InputError(
            f"--out holds {staging}, from a run that is still going or was killed; "
            "remove it, or choose another folder"
        )
    new_folders = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from None
    try:
        yield staging
        for split in sorted(staging.iterdir(), reverse=True):  # train last: it marks a whole result
            split.rename(out / split.name)
    finally:
        shutil.rmtree(staging)
        with contextlib.suppress(OSError):  # only empty ones go
            for folder in new_folders:
                folder.rmdir()


def batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 100  # a piece takes memory, however short
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def tokenize(shards: Shards, files: list[Path], field: str, encoder: Encoder) -> int:
    """Returns the number of documents."""
    documents = 0
    total = sum(file.stat().st_size for file in files)
    seconds = 0.1 if sys.stderr.isatty() else 30  # a job's log keeps every redraw
    with tqdm(total=total, unit="B", unit_scale=True, mininterval=seconds, maxinterval=60) as bar:
        for batch in batches(p for file in files for p in read_pieces(file, field, bar.update)):
            tokens: list[int] = []
            for ids in encoder.encode(batch):
                tokens += ids
            shards.append(tokens)
            documents += sum(not piece.context for piece in batch)
    if shards.count == documents:
        raise InputError(f"there is no text in {files[0]}" + " or the others" * (len(files) > 1))
    return documents


def split_off(val: Shards, train: Shards, fraction: float, doc_token: int) -> bool:
    """Moves the end of `train` to `val`. Returns whether that took cutting a document in two."""
    cut = min(round(train.count * (1 - fraction)), train.count - 1)
    if cut < 2:
        raise InputError(
            f"--val-fraction {fraction} leaves none of the {train.count} tokens to train on; "
            "lower it, or give more text"
        )
    earliest = max(cut - WHOLE_DOCUMENT_TOKENS, cut // 2)
    (starts,) = (train.read(earliest, cut + 1) == doc_token).nonzero()
    if len(starts):
        cut = earliest + int(starts[-1])
    else:
        val.append([doc_token])
    train.move_tail(cut, val)
    return not len(starts)


def prepare(flags: argparse.Namespace) -> None:
    files = find_files(flags.inputs)
    with staging_folder(flags.out) as staging:
        encoder = Encoder(flags.tokenizer, flags.doc_token)
        train = Shards(staging / "train", encoder.vocab)
        documents = tokenize(train, files, flags.field, encoder)
        splits, cut_document = {"--data": train}, False
        if flags.val_fraction:
            val = splits["--val-data"] = Shards(staging / "val", encoder.vocab)
            cut_document = split_off(val, train, flags.val_fraction, encoder.doc_token)
        for shards in splits.values():
            shards.finish()

    print(f"files: {len(files):,}, documents: {documents:,}, vocabulary: {encoder.vocab:,}")
    command = ["./train"]
    for flag, shards in splits.items():
        folder = flags.out / shards.folder.name
        print(f"{folder}: {shards.count:,} tokens")
        command += [flag, str(folder)]
    if cut_document:
        print("note: the split falls inside a long document, whose end is now one of its own")
    if encoder.spelled:
        print(f"note: the document token's name is kept as plain text {encoder.spelled:,} times")
    print(f"train with: {shlex.join(command)} --doc-token {encoder.doc_token}")


def main() -> None:
    flags = parse_flags()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        prepare(flags)
    except InputError as error:
        stop(2, error)
    except OSError as error:
        stop(1, f"{error.filename or flags.out}: {error.strerror}; no shards were kept")
    except KeyboardInterrupt:
        stop(1, "interrupted; no shards were kept")


if __name__ == "__main__":
    main()

"""Reads files as texts and conversations, a bounded piece at a time."""

import io
import json
import os
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow
from tqdm import tqdm
from xopen import xopen

from . import records, tables
from .faults import Faults, InputError, stop_if_signalled
from .pieces import Piece, cut_document
from .tables import Rows

CHUNK_CHARS = 1 << 16
COMPRESSED = r"(\.(gz|bz2|xz|zstd?|lz4))?$"
# How JSON Lines start: with one object and no more, two lines that open one, or a very long line.
JSON_LINES = re.compile(r'\{ *"(.*\}\s*\Z|.*\n\s*\{|.{9999,}\Z)')

Item = Piece | records.Conversation | records.TokenIds


def text_chunks(stream: TextIO) -> Iterator[str]:
    line = 1
    while chunk := stream.read(CHUNK_CHARS):
        if bad := re.search("\0", chunk) or records.UNDECODED.search(chunk):
            line += chunk.count("\n", 0, bad.start())
            fault = "has a NUL, so it is binary" if bad[0] == "\0" else records.NOT_UTF8
            raise InputError(f"line {line} {fault}")
        line += chunk.count("\n")
        yield chunk


def rows_or_text(raw: io.BufferedReader, field: str, notes: set[str]) -> Rows | io.TextIOWrapper:
    if raw.peek().startswith((tables.PARQUET, tables.ARROW_FILE, tables.ARROW_STREAM)):
        return tables.table_rows(raw, field)
    unpacked: Any = xopen(raw, "rb", threads=0)
    if raw.name.endswith(".lz4"):  # the one format that xopen lacks
        unpacked = pyarrow.CompressedInputStream(raw, "lz4")
    start = (buffered := io.BufferedReader(unpacked, 1 << 16)).peek()
    if start.startswith((b"%PDF-", b"version https://git-lfs")):
        raise InputError("it is a PDF or a Git LFS pointer; extract its text, or run git lfs pull")
    stream = io.TextIOWrapper(buffered, json.detect_encoding(start), "surrogateescape")
    first_lines = re.split(r"\r\n?|\n", start.decode(stream.encoding, "replace"), maxsplit=20)
    head = "\n".join(first_lines).lstrip()
    suffix = Path(re.sub(COMPRESSED, "", raw.name.lower())).suffix
    if suffix in (".csv", ".tsv"):
        delimiters = "\t,;|" if suffix == ".tsv" else ",;\t|"
        if header := tables.find_header(first_lines[:20], delimiters, field):
            if header.line > 1:
                notes.add("lines above a CSV file's header were left out")
            return tables.csv_rows(stream, header, notes)
        if field != "text":
            raise InputError(f"its first line, {head.splitlines()[:1]!r:.80}, has no {field!r}")
        notes.add("a CSV file was read as one text, header and all; --field takes a column instead")
    elif suffix in (".json", ".jsonl", ".ndjson"):
        spread = head.startswith(("[", "{\n"))  # one array, or objects of several lines each
        return tables.unfolded(tables.json_values(stream) if spread else tables.json_lines(stream))
    elif suffix != ".txt" and JSON_LINES.match(head):
        return tables.json_lines(stream)
    return stream


def starts_with_content(path: Path, field: str) -> bool:
    """Is this a table whose first record has a text, a conversation or token ids?"""
    try:
        with path.open("rb") as raw:
            rows = rows_or_text(raw, field, set())
            return not isinstance(rows, io.TextIOWrapper) and records.has_content(
                next(rows)[1].keys(), field
            )
    except Exception:  # reading the file will tell what is wrong with it
        return False


def file_items(raw: io.BufferedReader, field: str, faults: Faults) -> Iterator[Item]:
    rows = rows_or_text(raw, field, faults.notes)
    if isinstance(rows, io.TextIOWrapper):
        yield from cut_document(text_chunks(rows), raw.name)
        return
    for place, record in rows:
        with faults.caught("records", where := f"{raw.name}, {place}"):
            if isinstance(record, InputError):
                raise record
            found = records.read_record(record, field, where, faults.notes)
            if isinstance(found, str):
                yield from cut_document([found], where)
            elif found is None:
                faults.counts["labelled false"] += 1
            elif isinstance(found, records.Conversation) or found.ids:
                yield found


def read_file(path: Path, field: str, faults: Faults, bar: Any) -> Iterator[Item]:
    try:
        if not path.is_file():
            raise InputError("it is a pipe, a device, a closed folder or a link to nothing")
        with path.open("rb") as raw:
            start = bar.n
            for item in file_items(raw, field, faults):
                stop_if_signalled()
                bar.update(start + raw.tell() - bar.n)
                yield item
    except InputError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise InputError(f"it is truncated, damaged or unreadable ({error!s:.200})") from None


def read_items(files: list[Path], field: str, faults: Faults) -> Generator[Item, None, None]:
    """A text file is one document, and each record has one. Empty ones are left out."""
    total = sum(map(os.path.getsize, filter(os.path.isfile, files))) * (1 + faults.skip)
    seconds = 0.1 if sys.stderr.isatty() else 30  # a job's log keeps every redraw
    with tqdm(total=total, unit="B", unit_scale=True, mininterval=seconds, maxinterval=60) as bar:
        for path in files:
            with faults.caught("files", path):
                if faults.skip:  # a file is skipped whole, so its end must be known to be good
                    all(read_file(path, field, Faults(skip=True), bar))
                yield from read_file(path, field, faults, bar)

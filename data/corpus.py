"""Reads text files and JSON Lines as clean documents, a bounded piece at a time."""

import codecs
import glob
import gzip
import io
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

PIECE_CHARS = 1 << 16
CONTEXT_CHARS = 64
LINE_LIMIT = 1 << 28  # characters in one JSON line, which is parsed whole

EXPORT = "export its text as JSON Lines"
FOREIGN = {
    b"\x28\xb5\x2f\xfd": "a zstd file; unpack it first",
    b"\xfd7zXZ": "an xz file; unpack it first",
    b"BZh91AY": "a bzip2 file; unpack it first",
    b"PK\x03\x04": "a zip file or an Office document; unpack it, or save it as plain text",
    b"PAR1\x15": f"a Parquet file; {EXPORT}",
    b"ARROW1": f"an Arrow file; {EXPORT}",
    b"%PDF-": "a PDF file; extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run git lfs pull",
}
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# Bytes that do not decode become a lone surrogate, to be refused where the line is known.
codecs.register_error("mark", lambda error: ("\udcff", getattr(error, "end", 0)))
SURROGATE = re.compile("[\ud800-\udfff]")
# Where tokenizers end a token, best first: before a lone space, after a lone newline, and between
# a word and white space or a Latin or CJK comma or full stop. Each finds its last such place.
CUTS = [
    re.compile(f".*{cut}", re.DOTALL)
    for cut in (r"\S(?= \S)", r"\S\n(?=\S)", r"\w(?=[\s,.\uff0c\u3002])")
]


class InputError(Exception):
    """A fault in the user's flags or files. The message names it and says what would work."""


class Piece(NamedTuple):
    text: str
    context: str  # the end of the piece before, or "" where a document starts
    where: str  # for messages


def walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        fault = "is a pipe or a device" if path.exists() else "does not exist"
        raise InputError(f"{path} {fault}; give text files, JSON Lines or folders of them")
    elif path.resolve() not in above:  # else a link leads round in a circle
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from walk(child, (*above, path.resolve()))


def find_files(inputs: list[str]) -> list[Path]:
    """Each file once: the inputs in the order given, folders and globs in bytewise name order."""
    files: dict[Path, Path] = {}
    for name in inputs:
        matches = [name] if os.path.lexists(name) else glob.glob(name, recursive=True)
        if not matches:
            raise InputError(f"{name} does not exist and matches no file; check the path")
        found = [file for match in matches for file in walk(Path(match))]
        if not found:
            raise InputError(f"{name} is an empty folder; give one with text or JSON Lines")
        for file in sorted(found, key=os.fsencode):
            files.setdefault(file.resolve(), file)
    return list(files.values())


def check_text(text: str, path: Path, line: int) -> None:
    """Refuses what did not decode in `text`, which starts on that line."""
    if "\0" in text:
        at, fault = text.index("\0"), "a NUL byte, so it is binary, or UTF-16 without a BOM"
    elif mark := SURROGATE.search(text):
        at, fault = mark.start(), "invalid bytes, perhaps accents in Latin-1 or Windows-1252"
    else:
        return
    line += text.count("\n", 0, at)
    raise InputError(f"{path}, line {line} has {fault}; give UTF-8 text (iconv converts to it)")


def cut_document(chunks: Iterable[str], where: str) -> Iterator[Piece]:
    context = rest = ""
    for chunk in chunks:
        if len(rest) >= PIECE_CHARS // 2:
            ends = (found.end() for cut in CUTS if (found := cut.match(rest)))
            end = next(ends, len(rest))
            text, rest = unicodedata.normalize("NFC", rest[:end]), rest[end:]
            yield Piece(text, context, where)
            context = text[-CONTEXT_CHARS:]
        rest += chunk
    if rest:
        yield Piece(unicodedata.normalize("NFC", rest), context, where)


def text_chunks(stream: TextIO, path: Path) -> Iterator[str]:
    line = 1
    while chunk := stream.read(PIECE_CHARS):
        check_text(chunk, path, line)
        line += chunk.count("\n")
        yield chunk


def field_text(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg}: column {error.pos + 1}"
        raise InputError(
            f"{where} is not valid JSON ({cause}); JSON Lines has one whole object on each line"
        ) from None
    if not isinstance(record, dict):
        raise InputError(f'{where} is not a JSON object; write each line as {{"{field}": "..."}}')
    if field not in record:
        names = ", ".join(map(repr, list(record)[:10])) or "none"
        raise InputError(f"{where} has no field {field!r} (it has {names}); name one with --field")
    text = record[field]
    if not isinstance(text, str):
        raise InputError(
            f"{where} has {json.dumps(text):.40} as {field!r}, not a string; "
            "mend the line, or name another field with --field"
        )
    if SURROGATE.search(text):
        raise InputError(f"{where} escapes half of a UTF-16 surrogate pair; mend the line")
    return text


def json_pieces(stream: TextIO, path: Path, field: str) -> Iterator[Piece]:
    for number, line in enumerate(iter(partial(stream.readline, LINE_LIMIT), ""), 1):
        where = f"{path}, line {number}"
        if len(line) == LINE_LIMIT:
            raise InputError(f"{where} reaches {LINE_LIMIT} characters; put it in a text file")
        check_text(line, path, number)
        line = line.lstrip("\ufeff").rstrip()  # joining files leaves their BOMs inside
        if line:
            text = field_text(line, field, where)
            chunks = (text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS))
            yield from cut_document(chunks, where)


def is_json_lines(path: Path, start: str) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    return suffix != ".txt" and bool(re.match(r'\s*\{".*\}\s*(\n\s*\{"|\Z)', start))


def file_pieces(raw: io.BufferedReader, path: Path, field: str) -> Iterator[Piece]:
    unpacked = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    head = unpacked.read(32)
    unpacked.seek(0)
    for start, what in FOREIGN.items():
        if head.startswith(start):
            raise InputError(f"{path} is {what}")
    encoding = next((name for bom, name in BOMS.items() if head.startswith(bom)), "utf-8-sig")
    stream = io.TextIOWrapper(unpacked, encoding, errors="mark")  # reads CRLF and CR as LF
    json_lines = is_json_lines(path, stream.read(PIECE_CHARS))
    stream.seek(0)
    if json_lines:
        yield from json_pieces(stream, path, field)
    else:
        yield from cut_document(text_chunks(stream, path), str(path))
    stream.detach()  # or it would close `raw`


def read_pieces(path: Path, field: str, advance: Callable[[int], object]) -> Iterator[Piece]:
    """A text file is one document, and JSON Lines has one on each line. Empty ones are left out.
    Calls `advance` with each further number of the file's bytes read."""
    try:
        with path.open("rb") as raw:
            done = 0
            for piece in file_pieces(raw, path, field):
                advance(raw.tell() - done)
                done = raw.tell()
                yield piece
            advance(raw.tell() - done)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file ({error})") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None

"""Reads the records of JSON, CSV, TSV, Parquet and Arrow, a bounded number at a time."""

import csv
import io
import json
import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple, TextIO

import pyarrow.parquet

from . import records
from .faults import InputError

LINE_LIMIT = 1 << 28  # characters in one record of JSON or one cell of CSV, which is parsed whole
JSON_CHARS = 1 << 16  # read together
TABLE_ROWS = 32  # likewise; each may be a book
JOINED_ROWS = 1000  # a quote that opens before so many whole rows of a TSV is only text
PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
INSIDE_QUOTES = re.compile(r'[^"]*(?:""[^"]*)*')

Rows = Iterator[tuple[str, Any]]  # each record's place, and the record or its InputError


# ---- JSON ----


def json_lines(stream: TextIO) -> Rows:
    for number, line in enumerate(iter(partial(stream.readline, LINE_LIMIT), ""), 1):
        if len(line) == LINE_LIMIT:
            raise InputError(
                f"line {number} reaches {LINE_LIMIT} characters; give a text file for each long "
                "text, or a line for each record"
            )
        try:
            if line := line.lstrip("\ufeff").strip():  # joining files leaves their BOMs inside
                yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            yield f"line {number}", InputError(f"it is no whole JSON object ({error!s:.80})")


def json_values(stream: TextIO) -> Rows:
    """The items of arrays, and any values between those. A value that the text at hand cuts off is
    parsed again with twice as much."""
    text, at, number, in_array, decoder = "", 0, 1, False, json.JSONDecoder()
    while True:
        at = BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            is_cut = error.pos > len(text) - 20 or error.msg.startswith("Unterminated")
            more = stream.read(max(JSON_CHARS, len(text) - at)) if is_cut else ""
            if not more and at == len(text) and not in_array:
                return
            if not more or len(text) - at > LINE_LIMIT:
                fault = f"is truncated, damaged or over {LINE_LIMIT} characters ({error.msg})"
                raise InputError(f"record {number} {fault}") from None
            text, at = text[at:] + more, 0
            continue
        yield f"record {number}", value
        number += 1


def is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def frame_rows(value: dict[str, Any]) -> list[Any] | None:
    """pandas writes a whole table as one object, unless it is asked for records."""
    has_rows = isinstance(value.get("data"), list)
    if has_rows and value.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if has_rows and value.keys() == {"schema", "data"} and "fields" in value["schema"]:
        return list(value["data"])
    if is_numbered(value):
        return [*value.values()]
    if value and all(map(is_numbered, value.values())):
        numbers = next(iter(value.values()))
        return [{name: column.get(n) for name, column in value.items()} for n in numbers]
    return None


def unfolded(rows: Rows) -> Rows:
    """Only a file's first value can be such a table."""
    for place, value in islice(rows, 1):
        frame = frame_rows(value) if isinstance(value, dict) else None
        if frame is None:
            yield place, value
        yield from ((f"row {number}", row) for number, row in enumerate(frame or [], 1))
    yield from rows


# ---- CSV and TSV ----


class Header(NamedTuple):
    line: int  # counted from 1
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


def count_filled(cells: list[str]) -> int:
    """pandas leaves the name of its first column empty, and that counts as filled."""
    count = sum(bool(cell.strip()) for cell in cells)
    has_index = count >= 2 and count == len(cells) - 1 and not cells[0]
    return len(cells) if has_index else count


def find_header(lines: list[str], delimiters: str, field: str) -> Header | None:
    """The first line that names what to read, below only lines with fewer filled cells."""
    for (above, line), delimiter in product(enumerate(lines), delimiters):
        *earlier, cells = (next(csv.reader([x], delimiter=delimiter)) for x in lines[: above + 1])
        names = [name.strip().lower() for name in cells]
        names = [field if name == field.lower() else name for name in names]
        is_widest = all(count_filled(x) < count_filled(cells) for x in earlier)
        if is_widest and records.has_content(names, field):
            return Header(above + 1, names, delimiter, f"{delimiter} " in line)
    return None


class TsvReader:
    """Many programs never quote a TSV's cells, so a quote may be text. This reads both kinds."""

    def __init__(self, lines: Iterator[str], width: int, notes: set[str]) -> None:
        self.lines, self.width, self.notes = lines, width, notes
        self.ahead: deque[str] = deque()  # lines that were read in search of a closing quote
        self.line_num = 0

    def next_line(self) -> str:
        return self.ahead.popleft() if self.ahead else next(self.lines, "")

    def is_row(self, line: str) -> bool:
        """Has it the header's two or more cells, and after them only empty ones?"""
        cells = line.rstrip("\n").split("\t")
        return 1 < self.width <= len(cells) and not any(cells[self.width :])

    def enclosed(self, line: str, start: int) -> tuple[str, str, int] | None:
        """For a cell that starts with a quote: its text, its last line and its end in that.
        None if the quotes do not enclose it."""
        taken: list[str] = []
        parts, size = [], 0
        all_rows = self.is_row(line)  # is each of the lines so far a row by itself?
        start += 1
        while line and size < LINE_LIMIT and not (all_rows and len(taken) >= JOINED_ROWS):
            end = INSIDE_QUOTES.match(line, start).end()  # type: ignore[union-attr]
            parts.append(line[start:end])
            if end < len(line):
                if line[end + 1 : end + 2] not in ("", "\t", "\n"):
                    break
                if taken and all_rows:
                    self.notes.add(
                        "quotes in a TSV were read as text, since they would join whole rows; if a "
                        "cell does hold both tabs and line ends, save the table as CSV"
                    )
                    break
                self.line_num += len(taken)
                return "".join(parts).replace('""', '"'), line, end + 1
            line, start = self.next_line(), 0
            taken.append(line)
            size += len(line)
            all_rows &= self.is_row(line) or not line.strip()
        self.ahead.extendleft(reversed([*filter(None, taken)]))
        return None

    def __iter__(self) -> Iterator[list[str]]:
        while line := self.next_line():
            self.line_num += 1
            cells, at = [], 0
            while at <= len(line.rstrip("\n")):
                if line.startswith('"', at) and (found := self.enclosed(line, at)):
                    cell, line, end = found
                else:
                    cell = line[at:].partition("\t")[0].rstrip("\n")
                    end = at + len(cell)
                cells.append(cell)
                at = end + 1
            yield cells


def csv_rows(stream: TextIO, header: Header, notes: set[str]) -> Rows:
    csv.field_size_limit(LINE_LIMIT)
    lines, names = islice(stream, header.line, None), header.names
    is_chat = records.has_conversation(names, "text")
    reader: Any = TsvReader(lines, len(names), notes)
    if header.delimiter != "\t":
        dialect: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.spaced}
        reader = csv.reader(lines, strict=True, **dialect)
    for cells in filter(lambda row: any(map(str.strip, row)), reader):  # those that are not blank
        record: Any = dict(zip(names, cells, strict=False))
        if is_chat and record.get("label", "").strip().lower() == "false":  # as a boolean is saved
            record["label"] = False
        if len(cells) < len(names) or any(cells[len(names) :]):
            record = InputError(f"it has {len(cells)} cells, not {len(names)}; put texts in quotes")
        yield f"line {header.line + reader.line_num}", record


# ---- Parquet and Arrow ----


def from_table(value: Any, kind: Any) -> Any:
    """A struct has the keys of every row, as null where a row lacks them."""
    if isinstance(value, list) and not pyarrow.types.is_integer(kind.value_type):
        return [from_table(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {k: from_table(x, kind.field(k).type) for k, x in value.items() if x is not None}
    if isinstance(kind, pyarrow.JsonType):
        return records.unquoted(value)
    return str(value) if pyarrow.types.is_temporal(kind) else value


def table_rows(raw: io.BufferedReader, field: str) -> Rows:
    def used(names: list[str]) -> list[str]:
        return [name for name in names if name == field or records.is_read(name)] or names

    if raw.peek().startswith(PARQUET):
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(TABLE_ROWS, None, used(table.schema_arrow.names), False)
    else:  # an Arrow file is a stream between two signatures
        raw.seek(len(ARROW_FILE) * raw.peek().startswith(ARROW_FILE))
        batches = (batch.select(used(batch.schema.names)) for batch in pyarrow.ipc.open_stream(raw))
    rows = (from_table(row, batch.schema) for batch in batches for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))

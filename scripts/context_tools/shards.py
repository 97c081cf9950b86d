"""Writes documents as llm.c shards, or packed as .npy with masks, which data/formats.c reads."""

import os
import random
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .documents import Document, Documents
from .packing import pack

SHARD_TOKENS = 100_000_000
COPY_TOKENS = 1 << 20
HEADER_BYTES = 1024


class Header(NamedTuple):
    """What each shard records; docs/data.md describes it."""

    vocab: int
    doc_token: int
    fingerprint: int
    pack: int
    longest_conversation: int
    unserved_doc_token: bool


class Shards:
    """Writes a folder of shards, of which all but the last are full."""

    def __init__(self, folder: Path, header: Header, parts: Iterable[Document], source: Documents):
        folder.mkdir()
        self.folder, self.header = folder, header
        self.masked = bool(header.pack)
        self.wide = header.vocab > 1 << (15 if self.masked else 16)
        self.dtype = f"<{'i' if self.masked else 'u'}{4 if self.wide else 2}"
        self.buffer = bytearray()  # of int32
        self.count = self.targets = self.padding = 0
        self.after_text = False
        self.write(parts, source)

    def separate(self, count: int) -> None:
        """Adds document tokens. Where there are masks, one is a target only as a text's end."""
        for _ in range(count):
            is_target, self.after_text = self.after_text or not self.masked, False
            token = self.header.doc_token if is_target else ~self.header.doc_token
            self.buffer += struct.pack("i", token)

    def write(self, documents: Iterable[Document], source: Documents) -> None:
        """Each token of padding is a document of its own, which costs attention the least."""
        length = self.header.pack
        runs: Iterable[Iterable[Document]] = pack(documents, length) if length else [documents]
        if self.folder.name == "val":  # train measures the first runs, and long texts come first
            random.Random(0).shuffle(runs := list(runs))
        for run in runs:
            for start, count, ends_text in run:
                self.separate(1)
                for at in range(start + 1, start + count, COPY_TOKENS):
                    self.buffer += source.read(at, min(COPY_TOKENS, start + count - at)).data
                    if len(self.buffer) >= 4 * COPY_TOKENS:
                        self.flush()
                self.after_text = ends_text
            self.padding += (gap := -(self.count + len(self.buffer) // 4) % (length or 1))
            self.separate(gap)
        self.separate(length)  # a window needs one more token, and a run keeps later files aligned
        self.flush()

    def flush(self) -> None:
        rest, self.buffer = np.frombuffer(self.buffer, np.int32).astype(self.dtype), bytearray()
        self.targets += int(np.count_nonzero(rest >= 0))
        size = SHARD_TOKENS + -SHARD_TOKENS % (self.header.pack or 1)  # whole runs
        while len(rest):
            shard, index = divmod(self.count, size)
            some, rest = np.split(rest, [size - index])
            path = self.folder / f"{shard:06}.{'npy' if self.masked else 'bin'}"
            with path.open("r+b" if index else "wb") as file:
                file.write(self.header_bytes(index + len(some)))
                file.seek(0, os.SEEK_END)
                file.write(some.tobytes())
            self.count += len(some)

    def header_bytes(self, count: int) -> bytes:
        if not self.masked:
            magic, version = (20240801, 7) if self.wide else (20240520, 1)
            return struct.pack("<3i4s2iQ992x", magic, version, count, b"vocb", *self.header[:3])
        array = {"descr": self.dtype, "fortran_order": False, "shape": (count,)}
        text = str(array) + " # vocb {} {} {:016x} {} {} {:d}".format(*self.header)
        start = b"\x93NUMPY\1\0" + struct.pack("<H", HEADER_BYTES - 10)
        return (start + text.encode()).ljust(HEADER_BYTES - 1) + b"\n"

"""Writes a stream of tokens as llm.c shards, which data/formats.c reads."""

import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SHARD_TOKENS = 100_000_000
COPY_TOKENS = 1 << 20
HEADER_BYTES = 1024


class Origin(NamedTuple):
    """What each header records of the tokenizer."""

    vocab: int
    doc_token: int
    fingerprint: int


class Shards:
    """A folder of shards. All but the last are full, so a position tells its shard."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        folder.mkdir()
        self.folder, self.origin = folder, origin
        self.dtype = np.dtype("<u2" if origin.vocab <= 1 << 16 else "<u4")
        self.count = 0

    def path(self, shard: int) -> Path:
        return self.folder / f"{shard:06}.bin"

    def offset(self, index: int) -> int:
        return HEADER_BYTES + index * self.dtype.itemsize

    def append(self, tokens: list[int] | NDArray[Any]) -> None:
        rest = np.asarray(tokens, self.dtype)
        while len(rest):
            shard, index = divmod(self.count, SHARD_TOKENS)
            some, rest = np.split(rest, [SHARD_TOKENS - index])
            with self.path(shard).open("r+b" if index else "wb") as file:
                file.seek(self.offset(index))
                file.write(some.tobytes())
            self.count += len(some)

    def read(self, start: int, end: int) -> NDArray[Any]:
        parts = [np.empty(0, self.dtype)]
        while start < end:
            shard, index = divmod(start, SHARD_TOKENS)
            count = min(end - start, SHARD_TOKENS - index)
            parts.append(np.fromfile(self.path(shard), self.dtype, count, "", self.offset(index)))
            start += count
        return np.concatenate(parts)

    def move_tail(self, start: int, to: "Shards") -> None:
        for at in range(start, self.count, COPY_TOKENS):
            to.append(self.read(at, min(at + COPY_TOKENS, self.count)))
        self.count = start

    def finish(self) -> None:
        """Cuts the files to the count, gives them their headers, and flushes them to disk."""
        magic, version = (20240520, 1) if self.dtype.itemsize == 2 else (20240801, 7)
        for path in list(self.folder.iterdir()):
            count = min(self.count - int(path.stem) * SHARD_TOKENS, SHARD_TOKENS)
            if count <= 0:
                path.unlink()
                continue
            with path.open("r+b") as file:
                file.write(struct.pack("<3i4s2iQ", magic, version, count, b"vocb", *self.origin))
                file.truncate(self.offset(count))
                file.flush()
                os.fsync(file.fileno())

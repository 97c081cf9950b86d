"""Holds the tokens of the whole corpus in a scratch file, until it is known where each goes."""

import itertools
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .encoders import Encoder


class Document(NamedTuple):
    start: int  # in the file of tokens; the shards get the document token in its place
    length: int
    ends_text: bool  # its end is that of a text, and neither a cut nor a conversation's

    def cut(self, length: int) -> tuple["Document", "Document"]:
        """The second part gains a token, since it starts with a document token too."""
        rest = Document(self.start + length - 1, self.length - length + 1, self.ends_text)
        return Document(self.start, length, False), rest


class Documents:
    """A record is a text, or all the documents of one conversation."""

    def __init__(self, scratch: IO[bytes], encoder: Encoder, fewest: int) -> None:
        self.tokens, self.fewest = scratch, fewest
        # Each record takes 13 bytes: where it ends, a checksum that its copies share, and its kind.
        self.bounds, self.checksums, self.is_text = array("q", [0]), array("I"), bytearray()
        self.checksum = 0  # of the open record
        self.doc_token, self.end_token = encoder.doc_token, encoder.end_token
        self.total = self.count = 0  # of the tokens and the records that are kept
        self.length, self.last = 0, -1  # of the open text, and its last token
        self.lengths: Counter[int] = Counter()  # N tokens have at most sqrt(2 N) different ones
        self.short = self.conversations = self.several = self.example = 0
        self.needs: Counter[int] = Counter()  # conversations, by their longest document
        self.longest = (0, "")  # of the conversations' documents, and where that is

    def add_texts(self, pieces: Iterable[list[int]]) -> None:
        """Each document token among the ids starts a document."""
        for ids in pieces:
            start = 0
            for _ in range(ids.count(self.doc_token)):
                self.extend(ids[start : (mark := ids.index(self.doc_token, start))])
                self.end_text()
                start = mark + 1
            self.extend(ids[start:])
        self.end_text()

    def extend(self, ids: list[int]) -> None:
        if ids:
            ids = ids if self.length else [self.doc_token, *ids]
            self.length, self.last = self.length + len(ids), ids[-1]
            self.write(array("i", ids))

    def write(self, ids: "array[int]") -> None:
        self.tokens.write(ids)
        self.checksum = zlib.crc32(ids, self.checksum)

    def end_text(self) -> None:
        if self.length:
            self.extend([] if self.end_token in (None, self.last) else [self.end_token or 0])
            self.keep([self.length], is_text=True)
            self.length = 0

    def add_conversation(self, documents: list[list[int]], where: str) -> None:
        self.write(array("i", itertools.chain(*documents)))
        if self.keep([*map(len, documents)], is_text=False):
            self.example = self.example if self.conversations else self.count - 1
            self.conversations += 1
            self.several += len(documents) > 1
            self.needs[max(map(len, documents))] += 1
            self.longest = max(self.longest, (max(map(len, documents)), where))

    def keep(self, lengths: list[int], is_text: bool) -> bool:
        """Makes a record of the tokens that were written last, unless they are too few."""
        checksum, self.checksum = self.checksum, 0
        if max(lengths) < self.fewest:
            self.short += 1
            self.tokens.seek(4 * self.total)
            return False
        self.total, self.count = self.total + sum(lengths), self.count + 1
        self.bounds.append(self.total)
        self.checksums.append(checksum)
        self.is_text.append(is_text)
        self.lengths.update(lengths)
        return True

    def read(self, start: int, count: int) -> NDArray[np.int32]:
        self.tokens.seek(4 * start)
        return np.frombuffer(self.tokens.read(4 * count), np.int32)

    def record(self, number: int) -> Document:
        start = self.bounds[number]
        return Document(start, self.bounds[number + 1] - start, bool(self.is_text[number]))

    def parts(self, number: int, held: int | None) -> tuple[list[Document], list[Document]]:
        """A record's documents for training, and for validation if that takes `held` tokens."""
        record = self.record(number)
        if held and held < record.length - 1:
            head, end = record.cut(record.length - held)
            return [head], [end]
        documents = [record]
        if not record.ends_text:
            starts = np.flatnonzero(self.read(record.start, record.length) == ~self.doc_token)
            bounds = itertools.pairwise([*starts.tolist(), record.length])
            documents = [Document(record.start + a, b - a, False) for a, b in bounds]
        return ([], documents) if held else (documents, [])

#!/usr/bin/env python3
"""Writes one small file of each kind of data into the folder given."""

import gzip
import struct
import sys
from pathlib import Path


def shard(magic: int, version: int, width: int, spare: bytes = b"") -> bytes:
    header = struct.pack("<3i", magic, version, 8) + spare
    return header.ljust(1024, b"\0") + bytes(range(8 * width))


def npy(version: int, descr: str, shape: str, fortran: bool = False) -> bytes:
    fields = f"{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n".encode()
    length = len(fields).to_bytes(2 if version == 1 else 4, "little")
    return b"\x93NUMPY" + bytes([version, 0]) + length + fields + bytes(range(6 * int(descr[2])))


def index(code: int, width: int, documents: bytes) -> bytes:
    """Of two sequences in 48 bytes. Megatron's counts its documents, and fairseq's does not."""
    sequences = struct.pack("<2i2q", 1, 48 // width - 1, 0, width)
    return b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, 2) + documents + sequences + documents


SEEDS = [
    index(4, 4, struct.pack("<q", 1)),
    index(8, 2, b""),
    shard(20240520, 1, 2),
    shard(20240801, 7, 4, struct.pack("<4s2iQ", b"vocb", 70000, 5, 1 << 60)),
    npy(1, "<u2", "(6,)"),
    npy(2, "<i4", "(2, 3)"),
    npy(3, "<i8", "(6, 1)", fortran=True),
    npy(1, "<u8", "(4294967296, 2147483647)"),
    struct.pack("<80H", *range(1000, 1080)),
    struct.pack("<80I", *range(1000, 1080)),
    "caf\u00e9\r\nau lait\r".encode("utf-8-sig"),
    "plain words".encode("utf-16-le"),
    b'{"text": "a"}\r\n{"text": "b"}\n',
    gzip.compress(b"text", mtime=0),
]

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS):
        (folder / f"seed-{number}").write_bytes(seed)

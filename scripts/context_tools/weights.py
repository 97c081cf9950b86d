"""Reads a model's safetensors files, a few rows at a time."""

import json
import math
import struct
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .faults import InputError
from .tokenizer_files import MASK, checksum, random_bits

DTYPES: dict[str, Any] = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F16": np.float16}
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PIECE = 1 << 16  # values that are in memory together


class Tensor(NamedTuple):
    path: Path
    start: int  # in bytes
    dtype: Any
    shape: tuple[int, ...]

    def read(self, first: int = 0, count: int | None = None) -> NDArray[np.float32]:
        """Some values, or all of them, in a row."""
        size, width = math.prod(self.shape), np.dtype(self.dtype).itemsize
        with self.path.open("rb") as file:
            file.seek(self.start + first * width)
            data = file.read(min(count or size, size - first) * width)
        return np.frombuffer(data, self.dtype).astype(np.float32)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()).items())
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(
            f"cannot read {path} as a JSON object ({error}); use an intact copy"
        ) from None


def long_checksum(pieces: Iterable[bytes], index: int) -> int:
    """As `checksum`, but fast. Only the last piece may end inside a word."""
    total = 0
    for data in pieces:
        words = np.frombuffer(data, np.uint64, len(data) // 8)
        indices = np.arange(len(words), dtype=np.uint64) + np.uint64(index & MASK)
        index += len(words)
        total += int(random_bits(words, indices).sum()) + checksum(data[8 * len(words) :], index)
    return total


def check_sum(path: Path) -> None:
    """A checkpoint of ours lists the checksum of each of its files."""
    sums = path.with_name("checksums.json")
    if not sums.exists() or not (expected := read_json(sums).get(path.name)):
        return
    if path.exists():
        with path.open("rb") as file:
            found = long_checksum(iter(partial(file.read, 4 * PIECE), b""), 0)
        if f"{found & MASK:016x}" == expected:
            return
    raise InputError(
        f"{path} is missing or does not match {sums.name}, so it is damaged; use an intact copy"
    )


def read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = {}
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, 100_000_000)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise InputError(
                    f"{path} has {name} as {entry['dtype']}; only F32, BF16 and F16 work"
                )
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            tensor = Tensor(path, start, DTYPES[entry["dtype"]], tuple(entry["shape"]))
            size = math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
            if not 8 + length <= start < start + size == end <= path.stat().st_size:
                raise ValueError(f"{name} does not lie inside it")
            tensors[name] = tensor
    except (OSError, ValueError, TypeError, KeyError, AttributeError, struct.error) as error:
        raise InputError(
            f"{path} is missing, cut short or damaged ({error}); get it again"
        ) from None
    check_sum(path)
    return tensors


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(
        (folder / x).exists() for x in (WEIGHTS, INDEX)
    )


def check_whole(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Each layer of the config must have all that any layer has."""
    parts = {name.split(".", 3)[3] for name in tensors if name.startswith("model.layers.")}
    count = config.get("num_hidden_layers")
    layers = range(int(count) if isinstance(count, int | float) and count > 0 else 1)
    needed = [
        EMBEDDING,
        "model.norm.weight",
        *([] if config.get("tie_word_embeddings") else [HEAD]),
    ]
    needed += [f"model.layers.{n}.{part}" for n in layers for part in parts or ["weight"]]
    for name in needed:
        if name not in tensors:
            raise InputError(f"{folder} lacks the tensor {name}, which its config calls for")


def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config, and the tensors that train would load."""
    config, names = read_json(folder / "config.json"), [WEIGHTS]
    entry = WEIGHTS if (folder / WEIGHTS).exists() else INDEX
    config.setdefault("tie_word_embeddings", config.get("model_type") == "smollm3")
    config.pop("time_step_limit", None)  # Mamba's, whose infinity is no JSON
    if (config.pop("transformers_weights", None) or entry) != entry:
        raise InputError(f"transformers_weights in {folder} names another file than {entry}")
    if entry == INDEX:
        places = read_json(folder / INDEX).get("weight_map")
        names = sorted({*map(str, places.values())}) if isinstance(places, dict) else []
    tensors = {k: x for name in names for k, x in read_tensors(folder / name).items()}
    if config.get("tie_word_embeddings") and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    check_whole(folder, config, tensors)
    return config, {name: x for name, x in tensors.items() if "rotary_emb.inv_freq" not in name}


def model_hash(tensors: dict[str, Tensor]) -> str:
    """As pretrained_hash of run/checkpoint/huggingface.c."""
    total = 0
    for name, tensor in tensors.items():
        starts = range(0, math.prod(tensor.shape), PIECE)
        pieces = (tensor.read(at, PIECE).tobytes() for at in starts)
        total += long_checksum(pieces, checksum(name.encode(), 0))
    return f"{total & MASK:016x}"

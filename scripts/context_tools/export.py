"""Makes a folder to upload or serve from a checkpoint: the model with any adapter merged, its
config and its tokenizer, and no optimizer."""

import contextlib
import json
import math
import shlex
import shutil
import struct
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import adapters
from .adapters import Model
from .console import Parser, printable
from .faults import InputError, begin_publishing, reported
from .tokenizer_files import TOKENIZER_FILES
from .weights import DTYPES, INDEX, PIECE, WEIGHTS, holds_model, read_json, read_model, read_tensors

FORMS = {"bf16": ("BF16", "bfloat16"), "fp32": ("F32", "float32")}  # in safetensors and in a config
HEADER_BYTES = 256  # more than a tensor's entry in a header takes


def parse_flags() -> Namespace:
    parser = Parser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a checkpoint, or a run for its latest one")
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add("--dtype", choices=FORMS, help="default: bf16, or fp32 with --adapter")
    add("--file-size", type=float, default=5, metavar="GB", help="the most in a file (default: 5)")
    add("--base", type=Path, metavar="DIR", help="an adapter's model, if it is not where that says")
    add("--adapter", action="store_true", help="write the adapter alone")
    flags = parser.parse_args()
    if not 0 < flags.file_size < math.inf:
        parser.error(f"--file-size is {flags.file_size}, but must be a number of GB above 0")
    flags.dtype = flags.dtype or ("fp32" if flags.adapter else "bf16")
    return flags


def find_checkpoint(run: Path) -> Path:
    """`latest` may be missing or stale, so a run's checkpoints are told by their numbers."""
    steps = {int(p.name[5:]): p for p in run.glob("step-*") if p.name[5:].isdecimal()}
    newest = steps.get(max(steps, default=0), run)
    for folder in (run, newest):
        if holds_model(folder) or (folder / adapters.CONFIG).exists():
            return folder.resolve()
    raise InputError(
        f"{newest} holds no whole model or adapter; give a run or a checkpoint that does"
    )


@contextlib.contextmanager
def appearing_whole(out: Path) -> Iterator[Path]:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} is not an empty folder; remove it, or choose another")
    target = out.resolve()
    if target == Path.cwd():
        raise InputError(
            f"--out {out} is the working directory, which cannot be replaced; choose another"
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from None
    with scratch:
        (staging := Path(scratch.name, "new")).mkdir()  # with the usual permissions
        yield staging
        begin_publishing(staging)
        staging.rename(target)


def merged_pieces(model: Model, name: str) -> Iterator[NDArray[np.float32]]:
    """The sum is in fp32, so that it is rounded only once."""
    tensor, update = model.tensors[name], model.updates.get(name)
    width = tensor.shape[-1]
    rows = max(16 * PIECE // width, 1)
    if update:
        a, b = (half.read().reshape(half.shape) for half in (update.a, update.b))
    for row in range(0, math.prod(tensor.shape) // width, rows):
        values = tensor.read(row * width, rows * width)
        if update:
            values += update.scale * (b[row : row + rows] @ a).ravel()
        if not np.isfinite(values).all():
            raise InputError(f"{name} is not finite, so the checkpoint is damaged or has diverged")
        yield values


def write_file(path: Path, model: Model, sizes: dict[str, int], dtype: str) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        shape = model.tensors[name].shape
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in sizes:
            file.writelines(x.astype(DTYPES[dtype]).tobytes() for x in merged_pieces(model, name))


def sizes_of(model: Model, dtype: str) -> dict[str, int]:
    width = np.dtype(DTYPES[dtype]).itemsize
    return {name: math.prod(tensor.shape) * width for name, tensor in model.tensors.items()}


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_model(folder: Path, model: Model, flags: Namespace) -> None:
    """A tensor that is larger than --file-size has a file to itself."""
    dtype, long_name = FORMS[flags.dtype]
    sizes = sizes_of(model, dtype)
    parts: list[dict[str, int]] = []
    room = 0.0
    for name, size in sizes.items():
        if size + HEADER_BYTES > room:
            parts.append({})
            room = flags.file_size * 1e9
        parts[-1][name] = size
        room -= size + HEADER_BYTES
    places: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        file = f"model-{number:05}-of-{len(parts):05}.safetensors" if parts[1:] else WEIGHTS
        write_file(folder / file, model, part, dtype)
        places |= dict.fromkeys(part, file)
    if parts[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        write_json(folder / INDEX, index)
    config = model.config | {"dtype": long_name, "torch_dtype": long_name}
    config.pop("auto_map", None)  # the code that it names does not come along
    write_json(folder / "config.json", config)


def write_adapter(folder: Path, source: Path, flags: Namespace) -> None:
    settings, record = adapters.read_settings(source), source / adapters.TRAINED
    if record.exists() and read_json(record).get("changes_base"):
        raise InputError(
            "this run changed RoPE or the vocabulary, which an adapter cannot carry, so it would "
            "be wrong on its base; leave out --adapter"
        )
    base = adapters.read_adapted(source, flags.base).base
    if flags.base:
        settings["base_model_name_or_path"] = str(base.resolve())
    alone = Model(source, {}, read_tensors(source / adapters.WEIGHTS), {})
    dtype = FORMS[flags.dtype][0]
    write_file(folder / adapters.WEIGHTS, alone, sizes_of(alone, dtype), dtype)
    write_json(folder / adapters.CONFIG, settings)
    if record.exists():
        shutil.copyfile(record, folder / record.name)


def copy_tokenizer(folder: Path, sources: list[Path]) -> None:
    """PEFT may have saved none, and never saves a generation_config.json. The base's serve then."""
    for patterns in (TOKENIZER_FILES, ["generation_config.json"]):
        for source in sources:
            files = [file for pattern in patterns for file in source.glob(pattern)]
            for file in files:
                (target := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)
            if files:
                break


def export(flags: Namespace) -> None:
    source = find_checkpoint(flags.run)
    is_adapter = (source / adapters.CONFIG).exists()
    if not is_adapter and (flags.adapter or flags.base):
        flag = "--adapter" if flags.adapter else "--base"
        raise InputError(f"{flag} is for an adapter, but {source} is a whole model; leave it out")
    with appearing_whole(flags.out) as folder:
        if flags.adapter:
            write_adapter(folder, source, flags)
            copy_tokenizer(folder, [source])
        else:
            model = (
                adapters.read_adapted(source, flags.base)
                if is_adapter
                else Model(source, *read_model(source), {})
            )
            write_model(folder, model, flags)
            copy_tokenizer(folder, [source, model.base])
        size = sum(file.stat().st_size for file in folder.rglob("*"))
    shown = (printable(shlex.quote(str(path))) for path in (source, flags.out))
    print("exported {} to {}:".format(*shown), f"{size / 1e6:,.1f} MB in {flags.dtype}")


def main() -> None:
    flags = parse_flags()
    with reported(flags.out, "nothing was exported"):
        export(flags)

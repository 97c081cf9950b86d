"""Finds the files behind the inputs. Of a data set, those are the files of one split."""

import glob
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from .corpus import COMPRESSED, starts_with_content
from .faults import InputError

TRAINING = ["train", "training"]
VALIDATION = ["validation", "valid", "val", "dev"]
TEST = ["test", "testing", "eval"]
TABLE = rf"\.(parquet|arrow|csv|tsv|jsonl?|ndjson){COMPRESSED}"


def walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields all but the folders that can be listed. Reading then tells what is wrong with them."""
    if not os.path.isdir(path) or not os.access(path, os.R_OK | os.X_OK):
        yield path
    elif path.resolve() not in above:  # else a link leads round in a circle
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from walk(child, (*above, path.resolve()))


def is_data_set(folder: Path, files: list[Path], flags: Namespace) -> bool:
    """It says so itself, or has a table such as data/train-00000.parquet or train/a.jsonl.gz."""
    card = (folder / "README.md").read_bytes() if os.path.isfile(folder / "README.md") else b""
    if re.match(rb"\W*---.*\n((?!---).*\n)*configs:", card):
        return True
    if {folder / "dataset_info.json", folder / "dataset_dict.json"} & {*files}:
        return True
    names = next((x for x in (TRAINING, VALIDATION, TEST) if flags.split in x), [flags.split])
    named = re.compile(rf"(.*/)?({'|'.join(map(re.escape, names))})(/.*|[-_. \d][^/]*)?{TABLE}")
    tables = (f for f in files if named.match(str(f.relative_to(folder))) and f.is_file())
    return any(starts_with_content(table, flags.field) for table in tables)


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(names[:10] or ["nothing"]) + more


def without_held_out(folder: Path, files: list[Path], notes: set[str]) -> list[Path]:
    """Leaves out a/test/1.txt beside a/train/2.txt, and c4-validation.json beside c4-train.json."""

    def starts(file: Path, split: list[str]) -> set[tuple[str, ...]]:
        """The words before each one that names the split."""
        words = re.findall(r"[^\W\d_]+", str(file.relative_to(folder)).casefold())
        return {tuple(words[:i]) for i, word in enumerate(words) if word in split}

    training = {start for file in files for start in starts(file, TRAINING)}
    held = {file for file in files if starts(file, VALIDATION + TEST) & training}
    if held:
        names = listed(sorted(str(file.relative_to(folder)) for file in held))
        notes.add(f"in {folder}, these are held-out data and are read only if named: {names}")
    return [file for file in files if file not in held]


def files_of_split(name: str, flags: Namespace, notes: set[str]) -> list[Path]:
    """`datasets` only lists and fetches them. Its own readers would change some records."""
    import datasets

    path = os.path.realpath(name) if os.path.isdir(name) else name
    try:
        if path != glob.escape(path):
            raise ValueError("datasets would take its path for a pattern")
        splits = datasets.load_dataset_builder(path, flags.subset).config.data_files
        if flags.split not in splits:
            raise ValueError(f"it has no split {flags.split}, only {', '.join(map(str, splits))}")
        fetched = datasets.DownloadManager().download([*splits[flags.split]])
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"{name} cannot be read as a data set ({error!s:.300}); check the path, --split and "
            "--subset, or name the files"
        ) from None
    files = [Path(file) for file in fetched if not Path(file).match("cache-*.arrow")]
    left = [f"the split {split}" for split in splits if split != flags.split]
    left += sorted(str(f.relative_to(path)) for f in {*walk(Path(path))} - {*files, Path(path)})
    notes.add(f"{name} is a data set, whose split {flags.split} is read; left out: {listed(left)}")
    return files


def find_files(flags: Namespace, notes: set[str]) -> list[Path]:
    """Each file once: the inputs in the order given, folders and globs in bytewise name order."""
    files: dict[str, Path] = {}
    for name in flags.inputs:
        matches = [name] if os.path.lexists(name) else glob.glob(name, recursive=True)
        on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists()
        found = files_of_split(name, flags, notes) if on_hub else []
        for path in map(Path, matches):
            below = [*walk(path)]
            if is_data_set(path, below, flags):
                found += files_of_split(str(path), flags, notes)
            else:
                found += without_held_out(path, below, notes)
        if not found:
            fault = "is an empty folder" if matches else "does not exist and matches no file"
            raise InputError(f"{name} {fault}; check the path")
        for file in sorted(found, key=os.fsencode):
            files.setdefault(os.path.realpath(file), file)
    if (flags.subset or flags.split != "train") and not any("is a data set" in n for n in notes):
        raise InputError(
            f"--split and --subset need a data set, and the inputs have no split {flags.split}; "
            "name the files instead"
        )
    return list(files.values())

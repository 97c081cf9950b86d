"""Finds the files behind the inputs. Of a data set, those are the files of one split."""

import glob
import itertools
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


def has_configs(folder: Path) -> bool:
    card = (folder / "README.md").read_bytes() if os.path.isfile(folder / "README.md") else b""
    return bool(re.match(rb"\W*---.*\n((?!---).*\n)*configs:", card))


def is_data_set(folder: Path, files: list[Path], flags: Namespace) -> bool:
    """It says so itself, or has a table such as data/train-00000.parquet or train/a.jsonl.gz."""
    if has_configs(folder):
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


def held_out(folder: Path, files: list[Path]) -> set[Path]:
    """Such as a/test/1.txt beside a/train/2.txt, or c4-validation.json beside c4-train.json."""

    def starts(file: Path, split: list[str]) -> set[tuple[str, ...]]:
        """The words before each one that names the split."""
        words = re.findall(r"[^\W\d_]+", str(file.relative_to(folder)).casefold())
        return {tuple(words[:i]) for i, word in enumerate(words) if word in split}

    training = {start for file in files for start in starts(file, TRAINING)}
    return {file for file in files if starts(file, VALIDATION + TEST) & training}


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
    if flags.split == "train" and os.path.isdir(name) and not has_configs(Path(path)):
        # The library goes by names then, and takes any with "train" in it, even test_of_train.csv.
        held = held_out(Path(path), [*walk(Path(path))])
        files = [file for file in files if file not in held]
        if not files:
            raise InputError(f"in {name}, the split train has only held-out files; name the files")
    left = [f"the split {split}" for split in splits if split != flags.split]
    left += sorted(str(f.relative_to(path)) for f in {*walk(Path(path))} - {*files, Path(path)})
    notes.add(f"{name} is a data set, whose split {flags.split} is read; left out: {listed(left)}")
    return files


def files_of(name: str, flags: Namespace, notes: set[str]) -> tuple[list[Path], bool]:
    """The files of one input, and whether any are a data set's."""
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists():
        return files_of_split(name, flags, notes), True
    top, matches = Path(name), [name]
    if not os.path.lexists(name):
        top = Path(*itertools.takewhile(lambda part: part == glob.escape(part), top.parts))
        matches = glob.glob(name, recursive=True)
    of_sets, others = [], []
    for path in map(Path, matches):
        below = [*walk(path)]
        if is_data_set(path, below, flags):
            of_sets += files_of_split(str(path), flags, notes)
        else:
            others += below
    if not of_sets + others:
        fault = "is an empty folder" if matches else "does not exist and matches no file"
        raise InputError(f"{name} {fault}; check the path")
    if held := held_out(top, others):
        names = listed(sorted(str(file.relative_to(top)) for file in held))
        notes.add(f"in {name}, these are held-out data and are read only if named: {names}")
    return of_sets + [file for file in others if file not in held], bool(of_sets)


def find_files(flags: Namespace, notes: set[str]) -> list[Path]:
    """Each file once: the inputs in the order given, folders and globs in bytewise name order."""
    files: dict[str, Path] = {}
    needs_data_set = flags.subset or flags.split != "train"
    for name in flags.inputs:
        found, of_data_set = files_of(name, flags, notes)
        needs_data_set = needs_data_set and not of_data_set
        for file in sorted(found, key=os.fsencode):
            files.setdefault(os.path.realpath(file), file)
    if needs_data_set:
        raise InputError(
            f"--split and --subset need a data set, and the inputs have no split {flags.split}; "
            "name the files instead"
        )
    return list(files.values())

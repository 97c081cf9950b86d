"""data/prepare.py on the folders and tables of published data sets."""

import json
import os
from pathlib import Path

import datasets
import pyarrow.feather
import pyarrow.parquet
import pytest
from corpora import as_bytes, tokens

SPLITS = {"train": ["first", 'second,\n"quoted"'], "test": ["unseen"]}
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: a.jsonl}
  - {split: test, path: b.jsonl}
- config_name: other
  data_files:
  - {split: train, path: b.jsonl}
---
A card.
"""


def write_table(path, texts):
    path, rows = Path(path), [{"id": i, "body": text} for i, text in enumerate(texts)]
    path.parent.mkdir(parents=True, exist_ok=True)
    table = datasets.Dataset.from_list(rows)
    if path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(table.data.table, path)
    else:
        writers = {".jsonl": table.to_json, ".csv": table.to_csv, ".parquet": table.to_parquet}
        writers[path.suffix](str(path))


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "parquet", "arrow"])
def test_tables(run, suffix):
    write_table(f"a.{suffix}", SPLITS["train"])
    run(f"a.{suffix} --field body --val-fraction 0")
    assert tokens() == as_bytes(SPLITS["train"])


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
@pytest.mark.parametrize("header", ["id,text", "\r\nA title\r\n\r\nID,Text "])
def test_csv_as_spreadsheets_save_it(run, delimiter, header):
    text = f'{header}\r\n1,"a\r\nb"\r\n,\r\n \r\n2,NA\r\n3,007\r\n'.replace(",", delimiter)
    Path("a.csv").write_bytes(text.encode("utf-8-sig"))
    run("a.csv --val-fraction 0")
    assert tokens() == as_bytes(["a\nb", "NA", "007"])


def write_data_set(form):
    if form == "saved":
        tables = {name: datasets.Dataset.from_dict({"body": SPLITS[name]}) for name in SPLITS}
        datasets.DatasetDict(tables).save_to_disk("set")
    for name, texts in SPLITS.items() if form != "saved" else ():
        write_table("set/" + form.format(name, "ab"[name == "test"]), texts)
    Path("set/README.md").write_text(CARD if form == "{1}.jsonl" else "A card.")


FORMS = ["data/{}-00000-of-00001.parquet", "{}.jsonl", "data/{}/part.csv", "{1}.jsonl", "saved"]


@pytest.mark.parametrize("form", FORMS)
def test_only_one_split_of_a_data_set_is_read(run, form):
    write_data_set(form)
    output = run("set --field body --val-fraction 0")
    assert tokens() == as_bytes(SPLITS["train"])
    assert "left out: the split test" in output and "README.md" in output
    run("set --field body --val-fraction 0 --split test --out test")
    assert tokens("test/train") == as_bytes(SPLITS["test"])
    assert "no split dev" in run("set --field body --split dev --out dev", status=2)


def test_a_subset(run):
    write_data_set("{1}.jsonl")
    run("set --field body --val-fraction 0 --subset other")
    assert tokens() == as_bytes(SPLITS["test"])


FOLDERS = {  # what is read, and what is left out
    "books": (["README.md", "train/1.txt"], ["test/2.txt", "validation/3.txt"]),
    "pages": (["c4-train.00-of-10.txt"], ["c4-validation.00-of-02.txt"]),
    "any case": (["a/Reviews_TRAINING.txt"], ["a/reviews-Dev1.txt", "a/reviews_eval/x.txt"]),
    "no sibling": (["latest.txt", "night-train.txt", "src/test.txt", "test.txt"], []),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_held_out_files_of_any_other_folder_are_left_out(run, kind):
    read, left = FOLDERS[kind]
    for name in read + left:
        Path("train/test", name).parent.mkdir(parents=True, exist_ok=True)
        Path("train/test", name).write_text(f"{name}\nends")
    output = run("train/test --val-fraction 0")
    assert tokens() == as_bytes([f"{name}\nends" for name in read])
    assert all(name in output for name in left) and ("held-out" in output) == bool(left)
    for name in left[:1]:
        run(f"train/test train/test/{name} --val-fraction 0 --out named")
        assert tokens("named/train") == tokens() + as_bytes([f"{name}\nends"])
    assert "need a data set" in run("train/test --split test --out test", status=2)


@pytest.mark.parametrize("fixture", ["test/port.json", "data/train.json"])
def test_a_table_without_text_makes_no_data_set(run, fixture):
    Path("code", fixture).parent.mkdir(parents=True)
    Path("code", fixture).write_text('{"port": "Brest"}')
    Path("code/main.py").write_text("import tide")
    run("code --skip-bad --val-fraction 0")
    assert tokens() == as_bytes(["import tide"])


def test_a_name_on_the_hub(run, monkeypatch):
    """The tests have no network, so a folder stands in for the hub."""
    write_data_set(FORMS[0])
    load, hub = datasets.load_dataset_builder, {"someone/stories": os.path.abspath("set")}
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, *x: load(hub[name], *x))
    assert "left out: the split test" in run("someone/stories --field body --val-fraction 0")
    assert tokens() == as_bytes(SPLITS["train"])
    assert "cannot be read as a data set" in run("someone/else --out no", status=2)


@pytest.mark.parametrize("pattern", ["set", "set/*", "set/**", "set/**/*.jsonl"])
@pytest.mark.parametrize("names", [["train", "val.train", "test_of_train"], ["Train", "Test"]])
def test_held_out_files_stay_out_of_globs_and_data_sets(run, pattern, names):
    for name in names:
        write_table(f"set/{name}.jsonl", [name])
    run(f"'{pattern}' --field body --val-fraction 0")
    assert tokens() == as_bytes(names[:1])

"""scripts/compare and scripts/reproduce."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from harness import BUILD, ENV, ROOT, SMALL, error_line, script, train
from matplotlib.figure import Figure

from context_tools import plots
from context_tools.comparison import Group
from context_tools.logs import read_run

PNG = b"\x89PNG"


def write_run(folder, steps=4, changes=None, **settings):
    """`changes` maps a step to values that replace the usual ones."""
    folder.mkdir(parents=True)
    records = [
        {
            "step": s,
            "loss": 5 - s / 2,
            "grad_norm": 2.0,
            "lr": 1e-3,
            "tokens_per_s": len(str(folder)),
        }
        | (changes or {}).get(s, {})
        for s in range(1, steps + 1)
    ]
    (folder / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    usual = {"out": str(folder), "seed": 0, "grid": {"dp": 1, "ring": 1}}
    (folder / "run.json").write_text(json.dumps(usual | settings))
    return folder


def compare(*arguments, status, python=(sys.executable, "-S")):
    """-S leaves only the standard library."""
    return script([*python, ROOT / "scripts" / "compare", *arguments], status)


@pytest.fixture
def first(tmp_path):
    return write_run(tmp_path / "first")


def test_timings_and_settings_do_not_stop_runs_being_identical(first, tmp_path):
    other = write_run(tmp_path / "two ranks", seed=7, grid={"dp": 1, "ring": 2}, chunk=64)
    output = compare(first, other, status=0)
    assert "identical at all 4 steps" in output
    grids = '{"dp": 1, "ring": 1} -> {"dp": 1, "ring": 2}'
    assert f"two ranks: seed 0 -> 7, grid {grids}, chunk null -> 64\n" in output


def test_the_first_and_the_largest_difference(first, tmp_path):
    other = write_run(tmp_path / "other", changes={2: {"loss": 4.000001}, 3: {"loss": 3.25}})
    same = write_run(tmp_path / "same")
    rows = [line.split() for line in compare(first, other, same, status=1).splitlines()]
    assert ["other", "0.25", "0%", "step", "2", "(loss)", "differs"] in rows
    assert ["same", "0", "0%", "-", "identical"] in rows
    assert "agree within 0.25" in compare(first, "--tolerance", "0.25", other, status=0)
    compare(first, other, "--tolerance", "0.24", status=1)


@pytest.mark.parametrize("key, value", [("grad_norm", 2.0000002), ("lr", 2e-3)])
def test_every_logged_value_counts_by_default(first, tmp_path, key, value):
    other = write_run(tmp_path / "other", changes={4: {key: value}})
    assert f"step 4 ({key})" in compare(first, other, status=1)


def with_weights(folder, **checkpoints):
    for name, content in checkpoints.items():
        (folder / name.replace("_", "-")).mkdir()
        (folder / name.replace("_", "-") / "model.safetensors").write_text(content)
    return folder


@pytest.mark.parametrize(
    "theirs, status",
    [
        ({"step_9": "nine", "step_10": "ten"}, 0),
        ({"step_9": "nine", "step_10": "TEN"}, 1),
        ({"step_8": "eight"}, 0),  # of another step, so it shows nothing
        ({}, 0),
    ],
)
def test_the_last_weights_count_where_both_runs_have_them(tmp_path, theirs, status):
    ours = with_weights(write_run(tmp_path / "a", 10), step_9="nine", step_10="ten")
    other = with_weights(write_run(tmp_path / "b", 10), **theirs)
    output = compare(ours, other, status=status)
    assert ("step 10 (weights)" if status else "identical at all 10 steps") in output


def test_an_update_that_no_log_shows_counts_unless_there_is_a_tolerance(text, tmp_path):
    for decay in ("0", "0.5"):
        flags = f"{SMALL} --data {text} --seq-len 16 --steps 1 --weight-decay {decay}"
        train(f"{flags} --out {tmp_path / decay}")
    runs = tmp_path / "0", tmp_path / "0.5"
    assert "identical" not in compare(*runs, status=1)
    assert "identical" not in compare(*runs, "--tolerance", "0", status=0)


def test_validation_counts_where_both_runs_measured_it(first, tmp_path):
    low, high = (write_run(tmp_path / str(v), changes={4: {"val_loss": v}}) for v in (3, 4))
    compare(first, low, status=0)
    assert "step 4 (val_loss)" in compare(low, high, "--tolerance", "0.5", status=1)


@pytest.mark.parametrize(
    "run, reason",
    [
        ({"steps": 3}, "steps, not"),
        ({"steps": 0}, "is empty"),
        ({"changes": {4: {"step": 9}}}, "has no step"),
        ({"changes": {2: {"loss": None}}}, "not finite"),
        ({"changes": {2: {"loss": float("nan")}}}, "not finite"),
        ({"changes": {2: {"grad_norm": float("inf")}}}, "not finite"),
    ],
)
def test_runs_that_never_agree(first, tmp_path, run, reason):
    other = write_run(tmp_path / "other", **run)
    pairs = [(first, other), (other, first)] + [(other, other)] * ("step" not in reason)
    for pair in pairs:
        output = compare(*pair, "--tolerance", "1e9", status=1)
        assert reason in output
        assert "identical" not in output


def test_a_log_that_an_editor_saved_and_a_missing_run_json(first, tmp_path):
    other = write_run(tmp_path / "other")
    log = other / "log.jsonl"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    (other / "run.json").unlink()
    assert "has no run.json" in compare(first, other, status=0)


@pytest.mark.parametrize(
    "name, tail, cause",
    [
        ("log.jsonl", b'{"step": 5, "lo', "line 5 of"),
        ("log.jsonl", b'{"step": 4, "loss": 3}', "repeats step 4"),
        ("log.jsonl", b'{"step": 5, "loss": "2,5"}', "must be a number"),
        ("log.jsonl", b'{"step": 5.5, "loss": 1}', "whole number"),
        ("log.jsonl", b'{"step": 5}', "a loss"),
        ("log.jsonl", b"\xff\xfe", "UTF-8"),
        ("run.json", b"}", "JSON"),
        pytest.param("log.jsonl", b"[" * 100000, "not one whole JSON object", id="bottomless"),
        pytest.param("log.jsonl", b'{"step": 5, "loss": %d}' % 10**400, "a number", id="huge"),
    ],
)
def test_damaged_files_are_named(first, tmp_path, name, tail, cause):
    path = write_run(tmp_path / "other") / name
    path.write_bytes(path.read_bytes() + tail)
    line = error_line(compare(first, path.parent, status=2))
    assert cause in line
    assert str(path) in line


def test_bad_arguments(first, tmp_path):
    assert "RUN" in error_line(compare(status=2))
    assert "absent" in error_line(compare(first, tmp_path / "absent", status=2))
    for tolerance in ("nan", "inf", "-1", "tight"):
        assert "--tolerance" in error_line(
            compare(first, first, "--tolerance", tolerance, status=2)
        )


def test_each_group_has_its_own_first(first, tmp_path):
    a, b = (write_run(tmp_path / "more" / name, changes={1: {"loss": 9}}) for name in "ab")
    compare(first, first, "--beside", a, b, status=0)
    compare(first, first, "--beside", a, first, status=1)


def test_plots(first, tmp_path):
    pytest.importorskip("matplotlib", reason="--plot needs matplotlib")
    broken = write_run(tmp_path / "broken", changes={2: {"loss": None}})
    empty = write_run(tmp_path / "empty", steps=0)
    python, path = [sys.executable], tmp_path / "curves.png"
    compare(first, broken, empty, "--plot", path, status=1, python=python)
    assert path.read_bytes().startswith(PNG)
    output = compare(first, first, "--plot", tmp_path / "absent" / "a.png", status=2, python=python)
    assert "--plot" in error_line(output)


def write_evaluation(folder, bins):
    write_run(folder, seq_len=800)
    record = {"step": 0, "val_loss": 2.5, "val_loss_by_position": bins, "tokens": 0, "time": 9}
    (folder / "log.jsonl").write_text(json.dumps(record) + "\n")
    return folder


def test_one_run(tmp_path):
    validated = {"val_loss": 3.25, "val_loss_by_position": [4, 2, 3, None, None, None, 1, 1]}
    validated["val_targets_by_position"] = [3, 1, 5, 0, 0, 0, 2, 2]
    run = write_run(tmp_path / "a", changes={3: validated})
    output = compare(run, "--plot", tmp_path / "a.svg", status=0, python=[sys.executable])
    assert "loss 3.0000 at step 4, val_loss 3.2500 at step 3" in output
    assert "3.5000 3.0000 - 1.0000" in output
    picture = (tmp_path / "a.svg").read_text()
    for label in ("loss", "validation loss", "validation loss by position", "a, step 3"):
        assert f"<!-- {label} -->" in picture
    assert "difference" not in picture


def test_evaluations(tmp_path):
    a, b = (write_evaluation(tmp_path / name, [3, None, 2, 1]) for name in "ab")
    assert "identical" in compare(a, b, status=0)
    c = write_evaluation(tmp_path / "c", [3, None, 1, 2])
    assert "step 0 (val_loss_by_position)" in compare(a, c, status=1)
    assert "must be a list" in error_line(compare(write_evaluation(tmp_path / "d", 3), status=2))

    axes = Figure().subplots()
    plots.draw_positions(axes, Group([read_run(a), read_run(c)], None))
    assert list(axes.lines[1].get_xdata()) == [100, 300, 500, 700]
    assert list(axes.lines[1].get_ydata()[2:]) == [1, 2]


def test_names_stay_text(tmp_path):
    pytest.importorskip("matplotlib", reason="--plot needs matplotlib")
    runs = [write_run(tmp_path / "$^$" / name) for name in ("$\\frac$", "_base", "a$b$")]
    path = tmp_path / "curves.svg"
    compare(*runs, "--beside", *runs, "--plot", path, status=0, python=[sys.executable])
    assert all(f"<!-- {run.name} -->" in path.read_text() for run in runs)
    assert "a?b/log.jsonl" in error_line(compare(runs[0], tmp_path / "a\nb", status=2))


def reproduce(arguments, status):
    pytest.importorskip("matplotlib", reason="scripts/reproduce would install matplotlib")
    path = f"{Path(sys.executable).parent}:{ENV['PATH']}"
    env = ENV | {"TRAIN": str(BUILD / "cpu" / "train"), "PATH": path}
    return script([ROOT / "scripts" / "reproduce", *shlex.split(arguments)], status, env=env)


def test_reproduce(text, tmp_path):
    out = tmp_path / "a sweep"
    output = reproduce(f"{text} {SMALL} --seq-len 64 --steps 5 '--out={out}' --bitwise 8", status=0)
    usual, bitwise, seeds = output.split("Against")[1:]
    assert "seed 0 -> 1" in seeds and "The runs differ by up to" in seeds
    assert "The runs differ" in usual
    assert "The runs are identical at all 5 steps" in bitwise
    assert (out / "curves.png").read_bytes().startswith(PNG)
    for mode, shards in [("usual", 0), ("bitwise", 8)]:
        runs = [json.loads(path.read_text()) for path in sorted(out.glob(f"{mode}/*/run.json"))]
        grids = [(run["grid"]["ring"], run["grid"]["ulysses"]) for run in runs]
        assert grids == [(2, 2), (1, 1), (2, 1), (4, 1), (1, 2)]
        assert {run["bitwise"] or 0 for run in runs} == {shards}


def test_reproduce_takes_the_splits_that_suit_its_slices(text, tmp_path):
    output = reproduce(f"{text} {SMALL} --seq-len 64 --steps 2 --seed 7 --out {tmp_path}", status=0)
    assert "The runs are identical at all 2 steps" in output and "seed 7 -> 6" in output
    runs = {p.parent.name: json.loads(p.read_text()) for p in tmp_path.glob("bitwise/*/run.json")}
    assert runs.keys() == {"ring-1", "ring-2", "ulysses-2", "hybrid-4"}
    assert {run["bitwise"] for run in runs.values()} == {"2x2"}


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--steps 3", "text"),
        ("absent.txt", "absent.txt"),
        ("{text} --stepz 3", "--stepz"),
        ("{text} --bitwise 6", "multiple of 4"),
        ("{text} --bitwise 2x3", "multiple of 4"),
        ("{text} --bitwise 2x", "such as 2x2"),
        ("{text} --attention=ulysses", "--attention"),
    ],
)
def test_reproduce_refuses(text, tmp_path, arguments, cause):
    output = reproduce(f"{arguments.format(text=text)} --out {tmp_path}", status=2)
    assert cause in error_line(output)


def two_sets(second):
    sets = [("long", 2.0), ("$hort", second)]
    both = {"loss_by_position": [3.0] * 4, "targets_by_position": [2] * 4, "loss": 3.0}
    each = [both | {"data": name, "loss": x, "loss_by_position": [x] * 4} for name, x in sets]
    return {4: {f"val_{key}": value for key, value in both.items()} | {"val_sets": each}}


def test_each_validation_set_is_shown_compared_and_drawn(tmp_path):
    a, b = (write_run(tmp_path / str(x), changes=two_sets(x)) for x in (4.0, 4.5))
    assert "$hort: 4.0000, by quarter of the context 4.0000 4.0000" in compare(a, status=0)
    assert "step 4 (val_loss_by_position)" in compare(a, b, status=1)
    ax = Figure().subplots()
    plots.draw_positions(ax, Group([read_run(a), read_run(b)], None))
    assert [line.get_ydata()[0] for line in ax.lines] == [2, 4, 2, 4.5]
    assert ax.get_legend().texts[3].get_text() == "4.5, step 4, $hort"

"""A resume is the same run, and destroys nothing that the run did not write."""

import json
import os
import shutil
import sys

import pytest
from folders import TINY, assert_same_run, snapshot, steps_in
from harness import BUILD, ENV, REFERENCE, ROOT, read_log, refused, script, train, write_text


def settings(out):
    return json.loads((out / "run.json").read_text())


def as_released(out):
    """Earlier versions recorded neither what was given nor the directory."""
    old = {key: value for key, value in settings(out).items() if key not in ("given", "directory")}
    (out / "run.json").write_text(json.dumps(old))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("record", ["new", "released", "lost"])
@pytest.mark.parametrize(
    "flags",
    [
        f"{TINY} --lr 1e-4 --batch 2 --seed 3 --rope-scaling linear:2 --doc-token 46 --no-shuffle",
        f"{TINY} --min-lr 0 --warmup 3 --grad-clip 0 --weight-decay 0 --bitwise 2 --chunk 4",
        f"--init {REFERENCE}/qwen3 --lr 1e-3 --seq-len 32 --rope-scaling yarn:4 --rope-theta 99",
    ],
    ids=["data", "schedule", "init"],
)
def test_the_folder_is_a_whole_command(tmp_path, text, out, flags, record):
    val = write_text(tmp_path / "val.txt", 200)
    flags += f" --data {text} --val-data {val} --val-every 3 --steps 8 --save-every 1 --keep 7"
    train(f"{flags} --out {tmp_path}/whole")
    train(f"{flags} --out {out} --stop-after 4")
    {"new": id, "released": as_released, "lost": lambda _: os.remove(out / "run.json")}[record](out)
    assert "notice" not in train(f"--out {out} --resume").stdout
    assert_same_run(out, tmp_path / "whole")
    assert steps_in(out) == [2, 3, 4, 5, 6, 7, 8]
    assert (out / "latest/config.json").read_text() == (
        tmp_path / "whole/latest/config.json"
    ).read_text()


def test_the_stored_format_needs_only_its_data(out):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", out)
    expected = [step["loss"] for step in read_log(out)]
    train(f"--out {out} --resume --data {out}/text.txt")
    assert [step["loss"] for step in read_log(out)] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("flags, warmup, min_lr", [("", 2, 1e-3), ("--warmup 1 --min-lr 0", 1, 0)])
def test_defaults_follow_the_steps_and_the_rate(text, out, released, flags, warmup, min_lr):
    """But for a warm-up that has ended."""
    train(f"{TINY} --data {text} --steps 20 --stop-after 5 --out {out} {flags}")
    if released:
        as_released(out)
    before = train(f"--out {out} --resume --steps 40 --lr 1e-2 --stop-after 6").stdout
    assert (settings(out)["warmup"], settings(out)["min_lr"]) == (warmup, min_lr)
    assert f" to {read_log(out)[-1]['lr']:.3g}\n" in before.partition("learning rate changes")[2]
    train(f"--out {out} --resume --stop-after 7")
    assert (settings(out)["steps"], settings(out)["lr"]) == (40, 1e-2)


def test_a_given_default_stays_given(text, out):
    train(f"{TINY} --data {text} --steps 20 --warmup 2 --stop-after 1 --out {out}")
    train(f"--out {out} --resume --steps 90 --stop-after 2")
    assert settings(out)["warmup"] == 2


def test_what_belongs_to_one_start_is_not_taken_over(tmp_path, text, out):
    once = f"--stop-after 1 --trace {tmp_path}/t --sample 2 --prompt a --offload --recompute"
    train(f"{TINY} --data {text} --steps 3 --out {out} {once}")
    train(f"--out {out} --resume")
    keys = ("stop_after", "trace", "sample", "prompt", "offload", "recompute", "threads")
    assert not any(settings(out)[key] for key in keys) and len(read_log(out)) == 3


def test_the_split_is_taken_over_only_on_as_many_ranks(text, out):
    split = "--attention hybrid --ulysses-degree 2 --layout striped --dp 2 --fsdp all --bitwise 4"
    train(f"{TINY} --data {text} --batch 2 {split} --stop-after 1 --out {out}", ranks=4)
    keys = ("attention", "ulysses_degree", "layout", "dp", "fsdp", "bitwise")
    for step, (ranks, flags, expected) in enumerate(
        [
            (4, "", ["hybrid", 2, "striped", 2, 4, 4]),
            (4, "--attention ring", ["ring", None, "striped", 2, 4, 4]),
            (1, "", ["ring", None, "striped", 1, 1, 4]),
        ],
        2,
    ):
        train(f"--out {out} --resume --stop-after {step} {flags}", ranks=ranks)
        assert [settings(out)[key] for key in keys] == expected


@pytest.mark.parametrize("flag, then", [("", "hopper"), ("--kernels portable", "portable")])
@pytest.mark.parametrize("released", [False, True])
def test_kernels_are_taken_over_only_if_they_were_given(text, out, flag, then, released):
    train(f"{TINY} --head-dim 64 --data {text} --steps 2 --stop-after 1 --out {out} {flag}", "emu")
    if released:
        as_released(out)
    train(f"--out {out} --resume", "emu", env={"EMU_ARCH": "90"})
    assert settings(out)["kernels"] == ("hopper" if released else then)


def test_relative_paths_work_from_another_directory(tmp_path, text, monkeypatch):
    (tmp_path / "first").mkdir()
    shutil.copy(text, tmp_path / "first/a.txt")
    monkeypatch.chdir(tmp_path / "first")
    train(f"{TINY} --data *.txt --steps 3 --stop-after 1 --out out")
    monkeypatch.chdir(tmp_path)
    train("--out first/out --resume --stop-after 2")
    monkeypatch.chdir(tmp_path / "first/out")
    train("--out . --resume")
    assert len(read_log(tmp_path / "first/out")) == 3


@pytest.mark.parametrize("change", ["--model 135m", "--rope-scaling none"])
def test_a_given_change_is_not_hidden_by_the_run_s_values(text, out, change):
    train(f"{TINY} --data {text} --rope-scaling linear:2 --stop-after 1 --out {out}")
    assert "and with it the maths" in refused(f"--out {out} --resume {change}")


def test_a_new_run_has_no_changes_to_note(text, out):
    flags = f"{TINY} --data {text} --steps 2 --lr 1e-3 --precision bf16"
    assert "notice" not in train(f"{flags} --out {out}").stdout


def test_nothing_to_resume_is_said(text, out):
    assert "--resume found no run in" in refused(f"--out {out} --resume")
    assert "starts afresh" in train(f"{TINY} --data {text} --steps 1 --out {out} --resume").stdout


def test_a_run_with_no_checkpoint_starts_again_as_itself(tmp_path, text, out):
    flags = f"{TINY} --data {text} --steps 4 --seed 5"
    train(f"{flags} --out {tmp_path}/whole")
    train(f"{flags} --out {out} --stop-after 2")
    shutil.rmtree(out / "step-2")
    assert "--seed changes" in refused(f"--out {out} --resume --seed 6")
    assert "starts afresh" in train(f"--out {out} --resume").stdout
    assert_same_run(out, tmp_path / "whole")


def test_a_finished_run_samples_and_changes_nothing(text, out):
    first = train(f"{TINY} --data {text} --steps 2 --out {out} --sample 9 --prompt ZQZ").stdout
    before = snapshot(out)
    again = train(f"--out {out} --resume --sample 9 --prompt ZQZ").stdout
    assert again.partition("ZQZ")[2] == first.partition("ZQZ")[2] != "" and snapshot(out) == before


@pytest.mark.parametrize("split", ["--layout contiguous", "--chunk 2"])
def test_bitwise_keeps_its_layout_and_chunk_on_other_ranks(tmp_path, text, out, split):
    flags = f"{TINY} --data {text} --steps 4 --bitwise 4 {split}"
    train(f"{flags} --out {tmp_path}/whole")
    train(f"{flags} --out {out} --stop-after 2")
    train(f"--out {out} --resume --threads 1", ranks=2)
    assert_same_run(out, tmp_path / "whole")


def test_more_steps_bring_back_no_warm_up(text, out):
    train(f"{TINY} --data {text} --steps 20 --lr 1e-3 --decay-steps 0 --stop-after 2 --out {out}")
    train(f"--out {out} --resume --steps 500 --stop-after 3")
    train(f"--out {out} --resume --steps 900 --stop-after 4")
    assert [line["lr"] for line in read_log(out)] == pytest.approx([5e-4, 1e-3, 1e-3, 1e-3])


def test_a_warm_up_that_has_not_ended_follows_the_steps(text, out):
    train(f"{TINY} --data {text} --steps 20 --stop-after 1 --out {out}")
    train(f"--out {out} --resume --steps 500 --stop-after 2")
    assert settings(out)["warmup"] == 50


def test_a_mix_may_be_spelled_otherwise(tmp_path, text, out):
    other = write_text(tmp_path / "other.txt", seed=1)
    flags = f"{TINY} --data {text} --data {other} --mix 3,2 --steps 5"
    train(f"{flags} --out {tmp_path}/whole")
    train(f"{flags} --out {out} --stop-after 2")
    assert "--mix" in refused(f"--out {out} --resume --mix 3.0,2.5")
    train(f"--out {out} --resume --mix 3.0,2.0")
    assert_same_run(out, tmp_path / "whole")


def test_validation_sets_keep_their_names_in_another_directory(tmp_path, text, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text("a.txt", 200, seed=1), write_text("b.txt", 200, seed=2)
    sets = "--val-data a.txt --val-data b.txt --val-every 1"
    train(f"{TINY} --data {text} {sets} --steps 3 --stop-after 1 --out out")
    monkeypatch.chdir(out)
    train("--out . --resume --stop-after 2")
    monkeypatch.chdir("/")
    train(f"--out {out} --resume")
    names = [[one["data"] for one in line["val_sets"]] for line in read_log(out)]
    assert names == 3 * [["a.txt", "b.txt"]]


def test_validation_data_that_is_lost_can_be_given_up(tmp_path, text, out):
    val = write_text(tmp_path / "val.txt", 200)
    flags = f"{TINY} --data {text} --val-data {val} --val-every 1 --steps 4 --out {out} --resume"
    train(f"{flags} --stop-after 1")
    val.unlink()
    assert "--val-data none" in refused(f"--out {out} --resume")
    train(f"{flags} --val-data none --stop-after 2")
    train(f"--out {out} --resume")
    assert ["val_loss" in line for line in read_log(out)] == [True, False, False, False]


def test_bitwise_and_the_descent_can_be_turned_off(tmp_path, text, out):
    flags = f"{TINY} --data {text} --steps 6"
    train(f"{flags} --out {tmp_path}/usual")
    train(f"{flags} --bitwise 2 --decay-steps 1 --stop-after 1 --out {out}")
    off = "--bitwise none --decay-steps none --threads 1"
    assert "--bitwise)" not in train(f"--out {out} --resume {off} --stop-after 3", ranks=3).stdout
    assert "--bitwise)" not in train(f"--out {out} --resume").stdout
    rates = [[line["lr"] for line in read_log(run)[1:]] for run in (out, tmp_path / "usual")]
    assert rates[0] == rates[1]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("init_is_gone", [False, True])
def test_a_damaged_checkpoint_is_not_blamed_on_init(tmp_path, text, out, name, init_is_gone):
    model = shutil.copytree(REFERENCE / "llama", tmp_path / "model")
    flags = f"--init {model} --data {text} --seq-len 16 --lr 1e-3 --steps 3 --save-every 1"
    train(f"{flags} --stop-after 2 --out {out}")
    os.truncate(out / "step-2" / name, 100)
    if init_is_gone:
        shutil.rmtree(model)
    line = refused(f"--out {out} --resume")
    assert f"{name} is damaged" in line and "fall back to step-1" in line and "--init" not in line
    shutil.move(out / "step-2", tmp_path)
    assert "resuming from step 1\n" in train(f"--out {out} --resume").stdout


def test_what_the_tools_write_into_a_run_is_not_its_data(tmp_path):
    text, out = write_text(tmp_path / "text.txt"), tmp_path / "out"
    train(f"{TINY} --data {tmp_path} --steps 2 --stop-after 1 --out {out}")
    script([sys.executable, ROOT / "scripts/watch", out, "--once"], 0, timeout=60)
    needle = [sys.executable, ROOT / "scripts/needle", out / "latest", "--text", text, "--out", out]
    needle += ["--lengths", "96", "--depths", "2", "--", BUILD / "cpu/train"]
    script(needle, 0, env=ENV, timeout=60)
    assert {"tensorboard", "needle.json", "needle.svg"} <= {path.name for path in out.iterdir()}
    assert "20000 tokens in 1 file" in train(f"--out {out} --resume").stdout


# ---- What this run did not write ----


def refused_untouched(flags, out):
    (out / ".lock").touch()
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    line = refused(f"{flags} --out {out} --resume")
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before
    return line


@pytest.mark.parametrize(
    "name, content",
    [
        ("log.jsonl", '{"epoch": 1, "accuracy": 0.9}\n'),
        ("log.jsonl", '{"step": 1, "loss": 0.9, "tokens_per_s": 1}\n'),
        ("log.jsonl", "no JSON, and no line end"),
        ("run.json", '{"name": "another program"}'),
    ],
)
def test_another_program_s_files_stay(tmp_path, text, name, content):
    (tmp_path / name).write_text(content)
    assert f"{name} that this program did not" in refused_untouched(f"--data {text}", tmp_path)


@pytest.mark.parametrize(
    "line",
    ['{"step": 7, "accuracy": 0.9}\n', '{"step": 7, "val_loss": 2.1}\n', "epoch 1\n", "epoch 1"],
)
def test_another_program_s_lines_in_our_log_stay(text, out, line):
    train(f"{TINY} --data {text} --stop-after 1 --out {out}")
    with (out / "log.jsonl").open("a") as log:
        log.write(line)
    assert "log.jsonl that this program did not" in refused_untouched("", out)


@pytest.mark.parametrize("every", [2, 4])
def test_a_checkpoint_that_was_moved_away_keeps_its_log(tmp_path, text, out, every):
    train(f"{TINY} --data {text} --stop-after 4 --save-every {every} --out {out}")
    logs = []
    for n in range(2):
        logs.append((out / "log.jsonl").read_text())
        shutil.move(out / "step-4", tmp_path / f"published-{n}")
        train(f"--out {out} --resume --stop-after 4")
    assert [(out / f"old-log-{n}.jsonl").read_text() for n in (1, 2)] == logs


def test_a_blank_line_in_the_log_blocks_nothing(text, out):
    train(f"{TINY} --data {text} --stop-after 1 --out {out}")
    with (out / "log.jsonl").open("a") as log:
        log.write("\n")
    train(f"--out {out} --resume --stop-after 2")
    assert steps_in(out) == [1, 2]


def test_a_run_that_took_no_step_passes_nothing_on(text, out):
    train(f"{TINY} --steps 0 --sample 2 --out {out}")
    train(f"--data {text} --seq-len 16 --dim 64 --heads 4 --stop-after 1 --out {out} --resume")
    assert settings(out)["head_dim"] != 32 and settings(out)["steps"] > 0


def test_no_weights_are_offered_where_there_are_none(text, out):
    refused(f"{TINY} --data {text} --lr 1e30 --out {out}", status=1)
    assert "start afresh with another --out" in refused(f"--out {out} --resume --batch 2")


@pytest.mark.parametrize("flags", ["--data TEXT --steps 2", "--val-data TEXT --steps 0"])
def test_the_log_of_a_finished_run_stays(text, out, flags):
    flags = f"{TINY} {flags}".replace("TEXT", str(text))
    train(f"{flags} --out {out}")
    shutil.rmtree(out / "step-2", ignore_errors=True)
    assert "log of a finished run" in refused_untouched(flags, out)


def test_another_program_s_latest_link_stays(tmp_path, text):
    (tmp_path / "latest").symlink_to("epoch-3")
    train(f"{TINY} --data {text} --steps 1 --out {tmp_path}")
    assert os.readlink(tmp_path / "latest") == "epoch-3"

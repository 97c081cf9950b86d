"""--fsdp and --offload: the same results from less memory, whatever happens meanwhile."""

import json
import os
import shutil
import subprocess

import pytest
from curves import follows_the_curve
from folders import assert_same_run, digest, kill_and_resume, names, resume_on_a_full_disk
from harness import (
    BACKENDS,
    BUILD,
    CUDA_SOURCE,
    ENV,
    MPIRUN,
    ROOT,
    SMALL,
    error_line,
    read_log,
    refused,
    train,
    write_text,
)

# Three layers, so that every slot is used again, and units of several blocks.
DEEP = "--layers 3 --dim 64 --heads 2 --kv-heads 2 --head-dim 32 --ffn 72 --seq-len 37"


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("val") / "val.txt", 2000, seed=1)


@pytest.mark.parametrize(
    "name, ranks, flags",
    [
        ("plain", 1, "--offload"),
        ("plain", 3, "--fsdp all"),
        ("documents", 2, "--fsdp 2 --attention ulysses --offload"),
        ("documents", 7, "--fsdp all --offload"),
        ("plain", 6, "--fsdp 3 --dp 2 --attention hybrid"),
        ("documents", 4, "--fsdp all --dp 2 --recompute"),
        ("documents", 6, "--fsdp 2 --attention hybrid --bitwise 6 --offload"),
        ("qwen3", 5, "--fsdp all --offload"),  # its head is not tied
        ("qwen3", 4, "--fsdp 2 --attention hybrid"),
    ],
)
def test_curves(tmp_path, name, ranks, flags):
    follows_the_curve(tmp_path, name, ranks, flags, "cpu")


@pytest.mark.parametrize("backend", CUDA_SOURCE)
@pytest.mark.parametrize(
    "name, ranks, flags",
    [("plain", 3, "--fsdp all --offload"), ("documents", 4, "--fsdp 2 --dp 2 --attention ulysses")],
)
def test_curves_of_the_cuda_source(tmp_path, name, ranks, flags, backend):
    follows_the_curve(tmp_path, name, ranks, flags, backend)


def assert_one_hash(folder, flags, backend, *runs):
    """Each run is in parts, of which each resumes the one before."""
    for n, parts in enumerate([[(1, "")], *runs]):
        for ranks, split in parts:
            train(
                f"{DEEP} {flags} --batch 2 --steps 2 {split} --out {folder}/{n} --resume",
                backend,
                ranks,
            )
        assert digest(folder / str(n)) == digest(folder / "0"), parts


def test_one_hash_whatever_is_spread_and_also_across_a_resume(tmp_path, text, val):
    """Two groups share the three validation windows."""
    assert_one_hash(
        tmp_path,
        f"--data {text} --val-data {val} --val-windows 3 --bitwise 6",
        "cpu",
        [(3, "--fsdp all --offload")],
        [(4, "--fsdp all --dp 2 --attention ulysses")],
        [(6, "--fsdp 3 --dp 2 --offload --stop-after 1"), (2, "--fsdp 2")],
        [(2, "--stop-after 1"), (3, "--fsdp 3 --offload")],
    )


@pytest.mark.parametrize("backend", CUDA_SOURCE)
def test_one_hash_of_the_cuda_source(tmp_path, text, val, backend):
    flags = f"--data {text} --val-data {val} --val-windows 1 --bitwise 2 --seq-len 13"
    parts = [(4, "--fsdp 2 --dp 2 --offload --stop-after 1"), (4, "--fsdp all --dp 2")]
    assert_one_hash(tmp_path, flags, backend, parts)


@pytest.mark.parametrize(
    "ranks, split",
    [
        (2, "--dp 2 --batch 4 --fsdp 2"),
        (4, "--dp 2 --batch 2 --fsdp 2 --attention ulysses"),
        (2, "--dp 2 --batch 2"),
        (1, "--batch 2 --offload"),
    ],
    ids=["group", "groups and replicas", "replicas", "copies"],
)
def test_all_schedules_give_one_hash(tmp_path, text, ranks, split):
    """Without a ring, no wait of attention's stands in for a missing one."""
    for seed in range(12 if ranks == 1 else 4):  # under half of all schedules show an early copy
        flags = f"{DEEP} --seq-len 8 --data {text} --steps 2 {split} --out {tmp_path}/{seed}"
        train(flags, "emu", ranks, env={"EMU_SEED": str(seed)})
        assert digest(tmp_path / str(seed)) == digest(tmp_path / "0")
    train(f"{flags} --dp 1 --fsdp 1 --out {tmp_path}/alone", "emu")
    norm, alone = (read_log(tmp_path / name)[0]["grad_norm"] for name in ("0", "alone"))
    assert norm == pytest.approx(alone, rel=1e-4)


def test_offload_changes_no_bit_of_several_tiles(tmp_path, text):
    flags = f"{DEEP} --dim 16 --head-dim 8 --seq-len 4200 --data {text} --steps 2"
    for name in ("", "--recompute", "--offload"):
        train(f"{flags} {name} --out {tmp_path}/run{name}")
        assert digest(tmp_path / f"run{name}") == digest(tmp_path / "run")


def test_format_version_1_resumes_spread_out(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", tmp_path / "out")
    expected, flags = [r["loss"] for r in read_log(out)], (out / "flags.txt").read_text()
    train(f"{flags} --data {out}/text.txt --out {out} --resume --fsdp all --offload", ranks=3)
    assert os.readlink(out / "latest") == "step-8"
    assert [r["loss"] for r in read_log(out)] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_transfers_and_copies_start_before_the_compute_that_hides_them(text, tmp_path, backend):
    def next_compute(flags):
        """For each kind of event off the compute lane, what the host asked for next."""
        flags += f" {DEEP} --data {text} --steps 1 --dp 2 --batch 2 --trace {tmp_path}/t.json"
        train(flags, backend, 2)
        events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
        spans, found = [e for e in events if e["ph"] == "X" and e["pid"] == 1], {}
        for i, span in enumerate(spans):
            if span["tid"] != spans[0]["tid"]:
                after = (e["name"] for e in spans[i:] if e["name"] in ("wait", "ffn"))
                found.setdefault(span["name"], []).append(next(after))
        return found

    # Only the first two units and the last two have no layer to hide behind.
    spread, moved = next_compute("--fsdp 2 --recompute"), next_compute("--offload")
    assert spread["gather"] == ["wait"] * 2 + ["ffn"] * 5
    assert spread["reduce-scatter"] == ["ffn"] * 3 + ["wait"] * 2
    assert next_compute("--recompute")["all-reduce"][:3] == ["ffn", "ffn", "wait"]
    assert moved["to host"] == moved["from host"] == ["ffn"] * 6


@pytest.mark.parametrize("flags", ["--fsdp 3", "--fsdp 0", "--fsdp two", "--fsdp 1.5"])
def test_a_group_divides_the_ranks(text, flags):
    assert "--fsdp" in refused(f"{SMALL} --data {text} {flags}", ranks=2)


# ---- The default group ----


@pytest.mark.parametrize(
    "flags, group",
    [
        ("--plan 8 --model 8b", 1),  # on the CPU
        ("--plan 8 --model 135m --gpu 4090", 1),
        ("--plan 16 --model 1b --gpu h100", 8),  # 20.7 GiB is just over a quarter
        ("--plan 16 --model 1b --gpu h200", 1),
        ("--plan 64 --model 8b --gpu h100", 8),  # which it would not be with the slots
        ("--plan 64 --model 8b --gpu h100 --memory 10 --offload", 8),
        ("--plan 64 --model 8b --gpu 4090", 64),
        ("--plan 12 --model 1b --gpu h100", 12),
        ("--plan 8 --model 8b --gpu h100 --lora 32", 1),
        ("--plan 8 --model 8b --gpu h100 --fsdp 2", 2),
    ],
)
def test_the_default_group_of_a_plan(flags, group):
    assert json.loads(train(f"{flags} --json").stdout)["fsdp"] == group


def test_the_smallest_card_sets_the_group_and_a_resume_keeps_it(text, tmp_path):
    """The weights, gradients and optimizer take 12 MiB, and cuBLAS 32."""
    flags = f"{DEEP} --ffn 1152 --seq-len 2 --data {text} --steps 2 --resume"
    small, large = 46 << 20, 60 << 20

    def group(name, cards, more):
        program = [str(BUILD / "emu/train"), *f"{flags} --out {tmp_path}/{name} {more}".split()]
        first, second = (["-np", "1", "env", f"EMU_MEMORY={card}", *program] for card in cards)
        argv = [*MPIRUN, *first, ":", *second]
        done = subprocess.run(argv, env=ENV, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return json.loads((tmp_path / name / "latest/state.json").read_text())["settings"]["fsdp"]

    assert group("unequal", (large, small), "--stop-after 1") == 2
    assert group("unequal", (large, large), "") == 2
    assert group("large", (large, large), "--stop-after 1") == 1
    assert group("large", (small, small), "") == 1


# ---- Failures ----


def test_a_full_disk_in_a_spread_out_save(tmp_path, text):
    flags, out = f"{DEEP} --data {text} --steps 4 --fsdp 3", tmp_path / "out"
    train(f"{flags} --out {tmp_path}/unbroken", ranks=3)
    train(f"{flags} --out {out} --stop-after 2", ranks=3)
    done = resume_on_a_full_disk(flags, out, ranks=3)
    assert done.returncode == 1 and "No space left on device" in error_line(done.stderr)
    assert names(out) == ["latest", "log.jsonl", "run.json", "step-2"]
    train(f"{flags} --out {out} --resume", ranks=3)
    assert_same_run(out, tmp_path / "unbroken")


def test_killed_ranks(tmp_path, text):
    kill_and_resume(tmp_path, text, kills=3, ranks=3, seed=1, more="--fsdp all --ffn 200")

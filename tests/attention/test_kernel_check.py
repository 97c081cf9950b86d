"""The start-up check of a GPU's attention kernels, and which set a run then gets."""

import json
import re

import pytest
from harness import BUILD, error_line, read_log, refused, run, train

HOPPER = {"EMU_ARCH": "90"}
MODEL = "--layers 1 --dim 32 --heads 2 --kv-heads 2 --head-dim 64 --ffn 32 --seq-len 200 --steps 2"


def kernels_in(console):
    return re.search(r"^kernels  (\w+), which passed the start-up check$", console, re.M)[1]


def bits(out):
    curve = [(step["loss"], step["grad_norm"]) for step in read_log(out)]
    return curve, (out / "latest/model.safetensors").read_bytes()


def faulty(fault, flags, ranks=1, **options):
    """tests/emu/faulty_kernels.cu has the faults."""
    return run("tests/faulty_train", flags, "emu", ranks, env=HOPPER | {"FAULT": fault}, **options)


@pytest.mark.parametrize(
    "arch, flags, kernels",
    [
        ("90", "", "hopper"),
        ("90", "--head-dim 128", "hopper"),
        ("90", "--head-dim 32", "portable"),
        ("90", "--kernels portable", "portable"),
        ("89", "", "portable"),
        ("100", "", "portable"),
    ],
)
def test_which_kernels_a_run_gets(tmp_path, text, arch, flags, kernels):
    flags = f"{MODEL} --data {text} --out {tmp_path} {flags}"
    console = train(flags, "emu", env={"EMU_ARCH": arch}).stdout
    assert kernels_in(console) == kernels and "notice" not in console
    for file in ("run.json", "latest/state.json"):
        assert f'"kernels": "{kernels}"' in (tmp_path / file).read_text()


def test_sound_kernels_pass_on_several_tiles_and_kv_heads(text):
    console = train(f"{MODEL} --data {text}", "emu", env=HOPPER | {"EMU_SMS": "2"}).stdout
    assert kernels_in(console) == "hopper"


def test_one_older_gpu_makes_all_ranks_portable(tmp_path, text):
    script = tmp_path / "mixed"
    script.write_text('#!/bin/sh\nEMU_ARCH=$((90 - 10 * OMPI_COMM_WORLD_RANK)) exec "$@"\n')
    script.chmod(0o755)
    flags = f"{BUILD}/emu/train {MODEL} --data {text}"
    assert kernels_in(run(script, flags, "emu", 2).stdout) == "portable"
    line = error_line(run(script, f"{flags} --kernels hopper", "emu", 2, status=2).stderr)
    assert "(rank 1)" in line and "has 8.0" in line


def test_the_hopper_kernels_by_name(tmp_path, text):
    flags = f"{MODEL} --data {text} --kernels hopper"
    assert "has 8.6; use --kernels portable" in refused(flags, "emu", 2)
    assert "has 10.0" in refused(flags, "emu", env={"EMU_ARCH": "100"})
    assert "64 and 128, not 32" in refused(f"{flags} --head-dim 32", "emu", env=HOPPER)
    assert "kernels" not in train(flags, "cpu").stdout  # there the flag is idle


def test_a_resume_tells_when_the_kernels_change(tmp_path, text):
    flags = f"{MODEL} --data {text} --steps 3 --out {tmp_path} --resume"
    train(f"{flags} --stop-after 1", "emu", env=HOPPER)
    assert "notice" not in train(f"{flags} --stop-after 2", "emu", env=HOPPER).stdout
    console = faulty("dq hopper -1", flags).stdout
    assert 'notice: --kernels changes from "hopper" to "portable"' in console


@pytest.fixture(scope="module")
def portable_bits(tmp_path_factory, text):
    found = {}
    for kernels in ("portable", "hopper"):
        out = tmp_path_factory.mktemp(kernels)
        train(f"{MODEL} --data {text} --kernels {kernels} --out {out}", "emu", 2, env=HOPPER)
        found[kernels] = bits(out)
    assert found["portable"] != found["hopper"]  # or equal bits would show nothing
    return found["portable"]


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("out hopper -1", "rank 0 .*the output of row 5 differs"),
        ("lse hopper -1", "rank 0 .*of row 5 differs"),
        ("nan hopper -1", "rank 0 .*the output of row 5 differs"),
        ("dq hopper -1", "rank 0 .*dQ of row 5 differs"),
        ("dk hopper -1", "rank 0 .*dK or dV of row 5 differs"),
        ("race hopper -1", "rank 0 .*bits change from run to run"),
        ("dq hopper 1", "rank 1 .*dQ of row 5 differs"),
    ],
)
def test_a_fault_in_the_hopper_kernels_gives_the_portable_ones(
    tmp_path, text, portable_bits, fault, cause
):
    console = faulty(fault, f"{MODEL} --data {text} --out {tmp_path}", 2).stdout
    assert len(re.findall(f"^notice: the Hopper kernels failed .*{cause}", console, re.M)) == 1
    assert kernels_in(console) == json.loads((tmp_path / "run.json").read_text())["kernels"]
    assert kernels_in(console) == "portable" and bits(tmp_path) == portable_bits


@pytest.mark.parametrize(
    "fault, flags, cause",
    [
        ("dk hopper 1", "--kernels hopper", "Hopper kernels failed .*; use --kernels portable"),
        ("trap hopper 1", "", "CUDA: .*use --kernels portable"),
        ("out portable 1", "", "portable .* failed .*rank 1 .*the output .*plain arithmetic"),
        ("lse portable 1", "", "portable .* failed .*lse .*plain arithmetic"),
        ("dq portable 1", "--kernels portable", "portable .* failed .*dQ .*plain arithmetic"),
        ("dk portable 1", "--head-dim 32", "portable .* failed .*dK or dV .*plain arithmetic"),
        ("dv portable 1", "--head-dim 32", "portable .* failed .*dK or dV .*plain arithmetic"),
        ("race portable 1", "--head-dim 32", "portable .* failed .*from run to run"),
        ("trap portable 1", "", "CUDA: .*a kernel launch$"),
        ("newer-ptx portable -1", "", "no machine code .*GPU_ARCHS=90"),
        ("no-image portable -1", "", "no machine code .*GPU_ARCHS=90"),
    ],
)
def test_faults_that_end_the_run(text, fault, flags, cause):
    done = faulty(fault, f"{MODEL} --data {text} {flags}", 2, status=1)
    assert re.search(cause, error_line(done.stderr)) and "step" not in done.stdout

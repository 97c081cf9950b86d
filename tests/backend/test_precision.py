"""--precision bf16 on the CPU."""

import json
import platform
import re
import shutil
import subprocess

import pytest
from curves import BF16, cases, follows_the_curve
from folders import digest
from harness import CUDA_SOURCE, ROOT, SMALL, read_log, refused, run, train


@pytest.mark.parametrize(
    "program, groups", [("test_ops", "matmul"), ("test_attention", "flash pipes stretches")]
)
def test_kernels_against_fp64_and_threads_change_no_bit(program, groups):
    outputs = (
        run(f"tests/{program}", f"bf16 {groups} threads={n}", env={"MALLOC_PERTURB_": "1"}).stdout
        for n in (1, 3)
    )
    one, three = (
        re.search(r"^[1-9]\d* cases, 0 failed .* hash (\w+)$", o, re.M)[1] for o in outputs
    )
    assert one == three


@pytest.mark.parametrize("name", cases())
def test_reference_curves(tmp_path, name):
    follows_the_curve(tmp_path, name, 1, "--precision bf16", "cpu", tolerances=BF16)
    losses = [step["loss"] for step in read_log(tmp_path / "run")]
    assert losses != pytest.approx(cases()[name]["loss"], abs=1e-5)


def test_one_hash_at_any_ranks_and_threads(text, tmp_path):
    flags = f"{SMALL} --data {text} --seq-len 700 --doc-token 46 --steps 2 --bitwise 4"
    splits = [(1, "--threads 1"), (1, "--threads 3"), (2, "--attention ulysses"), (4, "--fsdp 2")]
    for n, (ranks, split) in enumerate(splits):
        train(f"{flags} {split} --precision bf16 --out {tmp_path}/{n}", ranks=ranks)
        assert digest(tmp_path / str(n)) == digest(tmp_path / "0")


def test_a_resume_keeps_it_or_notes_the_change(text, tmp_path):
    flags = f"--out {tmp_path} --resume"
    first = train(f"{SMALL} --data {text} --seq-len 16 --steps 4 --stop-after 1 {flags}").stdout
    changed = train(f"{flags} --precision bf16 --stop-after 2").stdout
    kept = train(f"{flags} --stop-after 3").stdout
    assert "in fp32" in first and "in bf16" in changed and "in bf16" in kept
    assert 'notice: --precision changes from "fp32" to "bf16"' in changed and "notice" not in kept


def test_a_run_of_an_earlier_version_gets_the_notice_too(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", tmp_path / "out")
    flags = f"{(out / 'flags.txt').read_text()} --data {out}/text.txt --out {out} --resume"
    assert "notice: --precision changes" in train(f"{flags} --precision bf16").stdout


@pytest.mark.parametrize("backend", CUDA_SOURCE)
def test_a_gpu_has_only_bf16(text, tmp_path, backend):
    flags = f"{SMALL} --data {text} --seq-len 16 --steps 2 --out {tmp_path} --resume"
    assert "a GPU has only" in refused(f"{flags} --precision fp32", backend)
    train(f"{flags} --stop-after 1", backend)
    assert json.loads((tmp_path / "run.json").read_text())["precision"] == "bf16"
    assert "in fp32" in train(flags).stdout  # since it was not given


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
@pytest.mark.parametrize("source", ["backend/cpu/gemm.c", "attention/kernels/flash_cpu.c"])
@pytest.mark.parametrize(
    "features, used", [("-mavx512bf16", True), ("-mavx512bf16 -mamx-bf16", False)]
)
def test_the_instruction_is_used_where_it_is_faster(source, features, used):
    flags = f"-O1 -S -o - -I. -D_GNU_SOURCE -DREAL=float -mfma -mavx512f {features} {source}"
    code = subprocess.check_output(["cc", *flags.split()], cwd=ROOT, text=True, timeout=200)
    assert ("vdpbf16ps" in code) == used

"""The command line: what is accepted, what is refused, and what a run prints."""

import json
import re

import pytest
from harness import BUILD, SMALL, has_gpu, read_log, refused, run, train

QUICK = f"{SMALL} --seq-len 16 --steps 1"


def settings(flags, out, ranks=1):
    train(f"{flags} --out {out}", ranks=ranks)
    return json.loads((out / "run.json").read_text())


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--seq_len=8", ["unknown flag --seq_len;", "--seq-len"]),
        ("--seqlen 8", ["unknown flag --seqlen;", "--seq-len"]),
        ("-seq-len 8", ["unknown flag -seq-len;", "--seq-len"]),
        ("--re-compute", ["unknown flag --re-compute;", "--recompute"]),
        ("--seq-length 8", ["unknown flag --seq-length; --help"]),
        ("-", ["unknown flag -;"]),
        ("--", ["unknown flag --;"]),
        ("--attention rings", ["ring|ulysses|hybrid", "rings"]),
        ("--steps", ["--steps needs a value"]),
        ("--steps --lr 1", ["--steps needs a value"]),
        ("--out=", ["--out needs a value"]),
        ("--steps -1", ["--steps", "from 0"]),
        ("--steps 0", ["--steps 0 needs --val-data"]),
        ("--steps 1.5", ["whole number"]),
        ("--steps 10x", ["'10x'"]),
        ("--steps 99999999999999999999", ["--steps"]),
        ("--seq-len 17M", ["--seq-len", "16777216"]),
        ("--lr nan", ["--lr"]),
        ("--lr -1", ["--lr"]),
        ("--lr 1e-4 --min-lr 1e-3", ["--min-lr", "above"]),
        ("--recompute=1", ["takes no value"]),
        ("--steps 1 extra", ["'extra'"]),
        ("--resume", ["--resume", "--out"]),
        ("--save-every 5", ["--save-every", "--out"]),
        ("--val-every 5", ["--val-data"]),
        ("--json", ["--plan"]),
        ("--ulysses-degree 2", ["hybrid"]),
        ("--chunk 4 --layout striped", ["zigzag"]),
        ("--init somewhere", ["--lr"]),
        ("--dp 2", ["--dp 2", "--batch 2"]),
        ("--dp 2 --batch 2", ["--dp 2", "rank count"]),
        ("--heads 3 --kv-heads 2 --head-dim 8", ["--kv-heads 2", "--heads 3"]),
        ("--dim 100 --heads 3", ["--head-dim"]),
        ("--head-dim 7", ["odd"]),
        ("--doc-token 256 --vocab 256", ["--doc-token 256"]),
        ("--trace /no/such/folder/trace.json", ["--trace", "/no/such/folder"]),
    ],
)
def test_bad_flags(text, flags, words):
    line = refused(f"--data {text} {flags}")
    assert all(word in line for word in words), line


def test_data_is_required():
    assert "--data" in refused("")


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--nonsense", "--nonsense"),
        ("--attention hybrid --ulysses-degree 2", "these work: 1"),
        ("--bitwise 8", "1, 2, 4, 8"),
    ],
)
def test_three_ranks_print_one_error(text, flags, words):
    assert words in refused(f"--data {text} {QUICK} {flags}", ranks=3)


def test_the_advice_for_too_many_ulysses_ranks_works(text, tmp_path):
    flags = f"--data {text} {QUICK} --attention ulysses"
    advice = refused(flags, ranks=4).split("; use ")[1]
    assert settings(f"{flags} {advice}", tmp_path, 4)["grid"] == {"dp": 1, "ring": 2, "ulysses": 2}


@pytest.mark.parametrize(
    "flags, words", [("--head-dim 48", "32, 64 and 128"), ("--ffn 100", "104")]
)
def test_shapes_that_cuda_has_no_kernels_for(text, flags, words):
    assert words in refused(f"--data {text} {QUICK} {flags}", "emu")
    train(f"--data {text} {QUICK} {flags}", "cpu")


def test_spellings_and_the_last_one_wins(text, tmp_path):
    run = settings(f"--data={text} {QUICK} --seq-len 3 --seq-len=0.25K --layout striped", tmp_path)
    assert (run["seq_len"], run["layout"], run["data"]) == (256, "striped", [str(text)])


def test_defaults(text, tmp_path):
    run = settings(f"--data {text} --stop-after 1", tmp_path)
    expected = {"seq_len": 1024, "steps": 200, "batch": 1, "warmup": 20, "seed": 0, "vocab": 256}
    expected |= {"attention": "ring", "layout": "zigzag", "weight_decay": 0.1, "grad_clip": 1}
    assert {key: run[key] for key in expected} == expected
    assert run["min_lr"] == pytest.approx(run["lr"] / 10)


@pytest.mark.parametrize("preset, parameters", [("135m", 134_515_008), ("1b", 1_235_814_400)])
def test_presets_have_the_published_sizes(preset, parameters):
    assert f" {parameters} parameters" in train(f"--plan 1 --model {preset}").stdout


def test_summary_and_step_lines(text, tmp_path):
    lines = train(f"--data {text} {QUICK} --steps 2 --out {tmp_path}", ranks=2).stdout.splitlines()
    for label in ("model", "ranks", "data", "memory"):
        assert sum(line.startswith(label) for line in lines) == 1
    steps = [line for line in lines if line.startswith("step")]
    for line, record in zip(steps, read_log(tmp_path), strict=True):
        assert f"loss {record['loss']:.4f} | grad norm {record['grad_norm']:.3f}" in line
        assert re.search(r"tokens/s .* FLOP/s \| \d+:\d\d:\d\d left$", line)


def test_a_device_of_unknown_peak_shows_no_utilisation(text):
    output = train(f"--data {text} {QUICK}", "emu").stdout
    assert "FLOP/s" in output and "peak" not in output


@pytest.mark.parametrize("backend", ["cpu", "emu"])
def test_version(backend):
    assert re.fullmatch(
        rf"context\.c [\d.]+ \({backend}\)\n", train("--version", backend, 2).stdout
    )


@pytest.mark.skipif(
    not (BUILD / "cuda/train").exists(), reason="no nvcc or no NCCL, so no CUDA build"
)
@pytest.mark.skipif(has_gpu(), reason="there is a GPU here")
def test_the_cuda_build_plans_without_a_gpu_and_says_that_it_found_none(text, tmp_path):
    assert json.loads(train("--plan 8 --json", "cuda").stdout)["backend"] == "cuda"
    assert "no CUDA GPU" in refused(f"--data {text} --out {tmp_path}/run", "cuda", 2, status=1)
    train(f"--data {text} {QUICK} --out {tmp_path}/run")


def test_a_bad_token_far_into_the_validation_windows_is_found_before_any_step(tmp_path):
    (tmp_path / "train.bin").write_bytes(bytes(1000))
    (tmp_path / "val.bin").write_bytes(bytes(4_000_000) + b"\xff\xff" + bytes(1000))
    flags = f"--data {tmp_path}/train.bin --val-data {tmp_path}/val.bin --val-windows 1000000"
    assert "val.bin" in refused(f"{flags} {QUICK} --vocab 256 --out {tmp_path}/run", ranks=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "program, tool", [("train", "data/prepare.py"), ("context-train", "context-prepare")]
)
def test_messages_name_the_tool_that_comes_with_the_program(tmp_path, program, tool):
    (tmp_path / program).symlink_to(BUILD / "cpu/train")
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n')
    assert (
        f"with {tool} FILE"
        in run(tmp_path / program, f"--data {tmp_path}/a.jsonl", status=2).stderr
    )

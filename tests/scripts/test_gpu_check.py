"""scripts/gpu-check, in a tree of stand-in programs that pass, fail, drift or hang on demand."""

import os
import re
import shutil
import subprocess

import pytest
from harness import ROOT

PASSES, FAILS, HANGS = "true", "exit 3", "echo $$ >hung.pid; exec sleep 60"
TRAIN = """
for rate in 1 $((RANKS * 80 + 20)) 1 9999; do echo "step 1/4 | $rate tokens/s | 1 FLOP/s"; done
[ "$ODD_RUN" = no-savings ] || echo "savings  it repeats attention, with the master weights"
while [ "$1" != --out ]; do [ $# -gt 0 ] || exit 0; shift; done
mkdir -p "$2/latest"
loss=5.5 norm=2 weights=1
case "$2" in */"$ODD_RUN") eval "$ODDITY" ;; esac
echo $weights >"$2/latest/model.safetensors"
for step in 1 2; do echo '{"loss": '$loss', "grad_norm": '$norm'}'; done >"$2/log.jsonl"
"""
PROGRAMS = {
    "bin/nvidia-smi": 'case $1 in -L) echo "GPU 0: Toy"; echo "GPU 1: Toy";; '
    "*compute_cap) echo ${CAPABILITY:-9.0};; *) echo Toy, 24 GiB, 580;; esac",
    "bin/nvcc": "echo release 13.0",
    "bin/make": 'echo make got "$@"',
    "bin/mpirun": '[ "$1" = --version ] && exit; shift 5; export RANKS=$1; shift; exec "$@"',
    "bin/compute-sanitizer": PASSES,
    "scripts/bench": 'echo bench got "$PYTHON" "$@"',
    "build/cuda/train": TRAIN,
    **{f"build/cuda/tests/test_{name}": PASSES for name in ("ops", "attention", "model")},
}


def gpu_check(tree, arguments="", status=0, programs=None, **env):
    """Returns the report, or else what the script printed, and each stage's verdict."""
    for name, body in (PROGRAMS | (programs or {})).items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(f"#!/bin/sh\n{body}\n")
        (tree / name).chmod(0o755)
    script = shutil.copy(ROOT / "scripts/gpu-check", tree / "scripts")
    env["PATH"] = f"{tree / 'bin'}:{os.environ['PATH']}"
    done = subprocess.run([script, *arguments.split()], env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    path = tree / "build/gpu-check.txt"
    report = path.read_text() if path.exists() else done.stderr
    return report, dict(re.findall(r"^(\w+) +\d+ s  (.*)$", report, re.MULTILINE))


def test_one_report_holds_the_host_and_every_stage(tmp_path):
    report, verdicts = gpu_check(tmp_path)
    stages = ["build", "kernels", "sanitizer", "ranks", "scaling", "bench"]
    stages += [f"hopper_{stage}" for stage in ("kernels", "ranks", "bench", "sanitizer")]
    assert verdicts == dict.fromkeys(stages, "passed")
    for fact in ("Toy, 24 GiB, 580", "release 13.0", "commit: ", "BACKEND=cuda"):
        assert fact in report
    assert "bench got python3 --quick --backend cuda --kernels portable" in report
    assert "--backend cuda --kernels hopper" in report and "test_attention hopper flash" in report
    assert "test_ops huge" in report and report.count("test_ops small -matmul") == 2
    assert "--out" not in report.partition("==== scaling")[2].partition("==== ")[0]
    assert re.search(r"2 +ulysses +180 +0\.90", report)


def test_it_goes_on_after_a_failure_and_a_hang(tmp_path):
    programs = {"bin/make": FAILS, "build/cuda/tests/test_model": HANGS}
    _, verdicts = gpu_check(tmp_path, "--seconds 4 build kernels bench", 1, programs)
    assert verdicts == {"build": "FAILED", "kernels": "TIMED OUT", "bench": "passed"}
    state = subprocess.getoutput(f"cat /proc/{int((tmp_path / 'hung.pid').read_text())}/stat")
    assert "(sleep) S" not in state


@pytest.mark.parametrize(
    "programs, failed",
    [
        ({"bin/make": '[ "$HOPPER" = 0 ]', "scripts/bench": '[ "$HOPPER" = 0 ]'}, "build"),
        ({"build/cuda/tests/test_attention": f'[ "$1" != hopper ] || {FAILS}'}, "hopper_kernels"),
    ],
)
def test_a_failure_of_the_hopper_kernels_costs_no_other_result(tmp_path, programs, failed):
    _, verdicts = gpu_check(tmp_path, "build kernels bench hopper_kernels", 1, programs)
    assert (verdicts[failed], verdicts["kernels"], verdicts["bench"]) == ("FAILED", *["passed"] * 2)
    assert failed != "build" or "no Hopper kernels" in verdicts["hopper_kernels"]


def test_a_failed_step_is_not_hidden_by_later_ones(tmp_path):
    _, verdicts = gpu_check(tmp_path, "kernels", 1, {"build/cuda/tests/test_ops": FAILS})
    assert verdicts == {"kernels": "FAILED"}


@pytest.mark.parametrize(
    "run, oddity, status",
    [
        ("ring-4", "loss=5.505", 0),
        ("ring-4", "loss=5.52", 1),
        ("ulysses-2", "norm=1.9", 1),
        ("ulysses-4", "loss=NaN", 1),
        ("ring-2", "exit 0", 1),
        ("fsdp", "loss=5.52", 1),
        ("frugal", "loss=5.5000005", 1),
        ("frugal", "weights=2", 1),
        ("frugal", 'trap "exit 1" EXIT', 1),
        ("no-savings", "", 1),
        ("bitwise-ring", "loss=5.5000005", 1),
    ],
)
def test_ranks_must_follow_one_rank(tmp_path, run, oddity, status):
    _, verdicts = gpu_check(tmp_path, "ranks", status, ODD_RUN=run, ODDITY=oddity)
    assert verdicts == {"ranks": "FAILED" if status else "passed"}


def test_a_skipped_stage_says_why(tmp_path):
    _, verdicts = gpu_check(tmp_path, "scaling", CUDA_VISIBLE_DEVICES="1")
    assert verdicts == {"scaling": "skipped: there is one GPU"}
    _, verdicts = gpu_check(tmp_path, "hopper_ranks", CAPABILITY="8.9")
    assert verdicts == {"hopper_ranks": "skipped: this GPU is no Hopper"}


@pytest.mark.parametrize(
    "arguments, cause",
    [("", "--rehearse"), ("kernel", "kernels"), ("--seconds=soon", "soon"), ("--report", "value")],
)
def test_refusals(tmp_path, arguments, cause):
    message, _ = gpu_check(tmp_path, arguments, 2, {"bin/nvidia-smi": FAILS})
    assert message.startswith("error:") and cause in message

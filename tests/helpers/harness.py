"""Finds the programs that scripts/test built, and runs them."""

import json
import os
import random
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from processes import end

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("CONTEXT_BUILD", "build")  # holds cpu/, emu/ and cuda/
SHARED = ROOT.parent / "shared"
REFERENCE = ROOT / "tests/fixtures/reference"  # make.py there describes it
MPIRUN = shlex.split("mpirun --allow-run-as-root --oversubscribe --bind-to none")
ENV = {
    "OMPI_MCA_pml": "ob1",  # looking for cluster fabrics takes longer than most tests
    "HWLOC_COMPONENTS": "-linuxio,-pci",  # and so does a scan of the PCI bus
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OPENBLAS_NUM_THREADS": "1",
    **os.environ,
}
# Small enough to take milliseconds a step, with a head size that every back end has.
SMALL = "--layers 2 --dim 64 --heads 4 --kv-heads 2 --head-dim 32 --ffn 96"


def has_gpu():
    try:
        return "GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except FileNotFoundError:
        return False


CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not has_gpu(), reason="no NVIDIA GPU here"))
BACKENDS = ["cpu", "emu", CUDA]
CUDA_SOURCE = ["emu", CUDA]


def command(program, flags="", backend="cpu", ranks=1):
    """One rank runs without mpirun."""
    launcher = [*MPIRUN, "-np", str(ranks)] if ranks > 1 else []
    return [*launcher, str(BUILD / backend / program), *shlex.split(flags)]


def run(program, flags="", backend="cpu", ranks=1, status=0, env=None, timeout=240):
    """Runs a built program, requires its exit status, and returns the finished process."""
    argv = command(program, flags, backend, ranks)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, env=ENV | (env or {}), text=True, errors="replace", **pipes) as p:
        try:
            out, err = p.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            end(p)
            raise
    assert p.returncode == status, f"{shlex.join(argv)} gave {p.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(argv, p.returncode, out, err)


def train(flags, backend="cpu", ranks=1, **options):
    return run("train", flags, backend, ranks, **options)


def error_line(output):
    lines = [line for line in output.splitlines() if line.startswith("error:")]
    assert len(lines) == 1, output
    return lines[0]


def refused(flags, backend="cpu", ranks=1, status=2, **options):
    """Requires a run to end with `status` and exactly one error line, and returns that line."""
    done = train(flags, backend, ranks, status=status, **options)
    return error_line(done.stdout + done.stderr)


def read_log(folder):
    return [json.loads(line) for line in (Path(folder) / "log.jsonl").read_text().splitlines()]


def write_text(path, size=20000, seed=0):
    """Writes `size` bytes of made-up sentences, each ending in a full stop (byte 46)."""
    rng = random.Random(seed)
    words = ["the", "ring", "passes", "keys", "and", "values", "to", "each", "rank", "in", "turn"]
    text = ""
    while len(text) < size:
        text += " ".join(rng.choices(words, k=rng.randint(1, 12))) + ".\n"
    Path(path).write_text(text[:size])
    return path


def script(argv, status, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def passes(program, arguments, backend, ranks=1):
    """Runs a C test, and returns the hash of all that rank 0 computed."""
    # glibc then fills new memory with -1.7e38, so that a read of what was never written shows.
    dirty = {"MALLOC_PERTURB_": "1"}
    output = run(f"tests/{program}", arguments, backend, ranks, env=dirty).stdout
    summary = re.search(r"^([1-9]\d*) cases, 0 failed .* hash (\w+)$", output, re.MULTILINE)
    assert summary, output
    return summary[2]

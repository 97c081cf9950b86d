"""How make suits the CUDA build to a host: its GPUs, and wherever it has the libraries."""

import os
import re
import shutil
import subprocess

import pytest
from harness import BUILD, ROOT

TRAIN = BUILD / "cuda/train"
pytestmark = pytest.mark.skipif(not TRAIN.exists(), reason="no nvcc or no NCCL, so no CUDA build")
NAMES = {"nccl": "nccl.h", "cublas": "cublas_v2.h", "cudart": "cuda_runtime.h"}


def libraries_of(program):
    found = re.findall(r"lib(\w+)\.so\S* => (\S+)", subprocess.getoutput(f"ldd {program}"))
    return {name: path for name, path in found if name in NAMES}


@pytest.mark.parametrize(
    "variable, places",
    [
        ("PYTHONPATH", ["nvidia/nccl", "nvidia/cublas", "nvidia/cuda_runtime"]),
        ("PYTHONPATH", ["nvidia/nccl", "nvidia/cu13", "nvidia/cu13"]),
        ("CONDA_PREFIX", [".", "targets/x86_64-linux", "targets/x86_64-linux"]),
    ],
    ids=["wheels for CUDA 12", "wheels for CUDA 13", "conda"],
)
def test_make_finds_libraries_with_versioned_names_only(tmp_path, variable, places):
    real = libraries_of(TRAIN)
    if any(path.startswith(("/lib", "/usr/lib")) for path in real.values()):
        pytest.skip("this system has the libraries itself, and they come first")
    homes = {name: tmp_path / "env" / place for name, place in zip(NAMES, places, strict=True)}
    for name, home in homes.items():
        (home / "lib").mkdir(parents=True, exist_ok=True)
        (home / "lib" / os.path.basename(real[name])).symlink_to(real[name])
        (home / "include").mkdir(exist_ok=True)
        (home / "include" / NAMES[name]).touch()
    (tmp_path / "bare/lib").mkdir(parents=True)  # comes first, but has no header
    (tmp_path / "bare/lib" / os.path.basename(real["nccl"])).symlink_to(real["nccl"])
    (tmp_path / "env/nvidia").mkdir(exist_ok=True)
    (tmp_path / "env/nvidia/__init__.py").touch()  # hides any real wheels
    built = [shutil.copy(BUILD / "cuda" / name, tmp_path) for name in ("train.c.o", "libcontext.a")]
    env = {"PATH": os.environ["PATH"], variable: str(tmp_path / "env")}
    make = ["make", "-sC", ROOT, "BACKEND=cuda", f"BUILD={tmp_path}", f"CUDA_HOME={tmp_path}/bare"]

    subprocess.run([*make, *(f"-o{name}" for name in built)], env=env, check=True)
    linked = libraries_of(tmp_path / "train")
    assert linked.keys() == homes.keys()
    assert all(os.path.samefile(os.path.dirname(linked[n]), homes[n] / "lib") for n in NAMES)
    probe = subprocess.run([*make, "-n", "has-nccl"], env=env, capture_output=True, text=True)
    assert str(homes["nccl"].parent) in probe.stdout


@pytest.mark.parametrize(
    "gpus, archs",
    [
        ("10.0", "100"),
        ("8.9", "89"),
        ("12.0 8.6 12.0", "86 120"),
        ("9.0 9.0", "90 90a"),
        ("7.5 8.9", "89"),
        ("8.9 99.0", "80 89 90 90a"),
        ("", "80 90 90a"),
    ],
    ids=["B200", "4090", "two kinds", "H100", "an old card too", "unknown to nvcc", "none"],
)
def test_a_plain_make_builds_for_the_gpus_at_hand(tmp_path, gpus, archs):
    smi = tmp_path / "nvidia-smi"
    smi.write_text(f"#!/bin/sh\nfor g in {gpus}; do [ $1 = -L ] && echo GPU 0 || echo $g; done\n")
    smi.chmod(0o755)
    make = ["make", "-nC", ROOT, f"BUILD={tmp_path}", *([] if gpus else ["BACKEND=cuda"])]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    commands = subprocess.check_output(make, env=env, text=True, timeout=60)
    assert set(re.findall(r"code=sm_(\w+)", commands)) == set(archs.split())
    newest = max(int(arch) for arch in archs.split() if arch.isdigit())
    assert set(re.findall(r"code=compute_(\w+)", commands)) == {str(newest)}

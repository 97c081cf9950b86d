"""The CUDA build on hosts whose toolkit has none of the libraries."""

import os
import re
import shutil
import subprocess

import pytest
from harness import BUILD, ROOT

TRAIN = BUILD / "cuda/train"
pytestmark = pytest.mark.skipif(not TRAIN.exists(), reason="no nvcc or no NCCL, so no CUDA build")
NAMES = ("nccl", "cublas", "cudart")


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

"""The first minute on GPUs, and --timeout there: the emulator plays NCCL and a stuck GPU."""

import os
import re
import subprocess

import pytest
from harness import BUILD, REFERENCE, ROOT, read_log, refused, train

MODEL = "--layers 1 --dim 32 --heads 2 --kv-heads 2 --head-dim 32 --ffn 32"
SHORT = f"{MODEL} --seq-len 45 --steps 100000"
MIB, GIB = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    "ranks, flags, connections",
    [
        (2, "--attention ulysses", 2),
        (3, "--attention ring", 2),
        (4, "--attention hybrid --fsdp 2", 5),
        (4, "--init WINDOWED --lr 1e-3 --layout contiguous", 2),
    ],
    ids=["ulysses", "ring", "hybrid", "sums go home to a peer of their own"],
)
def test_the_longest_length_fits_beside_what_nccl_takes(tmp_path, text, ranks, flags, connections):
    """A connection is a peer, both ways, or the collectives of a communicator."""
    if "WINDOWED" in flags:
        flags, connections = flags.replace("WINDOWED", f"{REFERENCE}/mistral"), 3
    else:
        flags += f" {MODEL}"
    (tmp_path / "long.txt").write_text(text.read_text() * 10)
    flags += f" --data {tmp_path}/long.txt --doc-token 46 --steps 2 --host-memory 0"
    spare = 32 * MIB + 2 * MIB  # cuBLAS takes the first
    env = {"EMU_NCCL_MEMORY": str(3 * GIB), "EMU_MEMORY": str(connections * 3 * GIB + spare)}
    line = refused(f"{flags} --seq-len 128k", "emu", ranks, env=env)
    longest = int(re.search(r"--seq-len (\d+)", line)[1])
    assert "does not fit" in refused(f"{flags} --seq-len {longest + 1}", "emu", ranks, env=env)
    train(f"{flags} --seq-len {longest} --out {tmp_path}/out", "emu", ranks, env=env)
    assert len(read_log(tmp_path / "out")) == 2


def test_nccl_out_of_memory_does_not_blame_the_kernels(text):
    env = {"EMU_NCCL_MEMORY": str(9 * GIB), "EMU_ARCH": "90"}
    line = refused(f"{SHORT} --head-dim 64 --data {text}", "emu", 2, status=1, env=env)
    assert re.search("NCCL: .*out of memory", line) and "kernels" not in line


@pytest.mark.parametrize(
    "failure, cause, blamed",
    [
        ("ncclSend:1:9", "NCCL: ", False),
        ("cublasGemmEx:1:2", "cuBLAS: ", False),
        ("ecc:1:150", "CUDA: uncorrectable", False),
        *((f"trap:1:{n}", "CUDA: an illegal", True) for n in range(150, 156)),
    ],
)
def test_only_a_trap_may_be_the_fault_of_the_hopper_kernels(text, failure, cause, blamed):
    """Whether CUDA, cuBLAS or NCCL is the first to notice it."""
    env = {"EMU_FAIL": failure, "EMU_ARCH": "90"}
    line = refused(f"{SHORT} --head-dim 64 --data {text}", "emu", 2, status=1, env=env)
    assert cause in line and ("--kernels portable" in line) == blamed


@pytest.mark.parametrize(
    "arch, version, needed",
    [(120, 22501, "2.26.2"), (100, 22403, "2.25.1"), (80, 21701, "2.18.0")],
)
def test_an_nccl_too_old_for_the_card_is_named(text, arch, version, needed):
    flags = f"{SHORT} --data {text} --steps 1"
    env = {"EMU_ARCH": str(arch), "EMU_NCCL_VERSION": str(version)}
    line = refused(flags, "emu", 2, status=1, env=env)
    assert re.search(f"NCCL 2.{version // 100 % 100}.{version % 100} is too old .* {needed};", line)
    train(flags, "emu", 1, env=env)  # one rank does not use it
    newer = "{}{:0>2}{:0>2}".format(*needed.split("."))
    train(flags, "emu", 2, env=env | {"EMU_NCCL_VERSION": newer})


@pytest.mark.parametrize("transfer", [1, 3, 4], ids=["all-reduce", "ring", "sums"])
def test_a_first_exchange_that_hangs_names_what_to_try(text, transfer):
    env = {"EMU_FAIL": f"hang:1:{transfer}"}
    line = refused(f"{SHORT} --data {text} --timeout 1", "emu", 3, status=1, env=env, timeout=30)
    assert "within 1 seconds: the first exchange" in line
    assert "NCCL_P2P_DISABLE=1" in line and "--shm-size" in line


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("place", ["stuck", "cudaMemcpyAsync", "cublasGemmEx", "launch"])
def test_a_gpu_that_is_stuck_in_compute_ends_the_run(text, ranks, place):
    """A kernel never ends, or the host spins in a call. The 25th is beside no transfer."""
    env = {"EMU_FAIL": f"{place}:{ranks - 1}:25", "EMU_SPIN": str(int(place != "stuck"))}
    flags = f"{SHORT} --data {text} --timeout 1"
    line = refused(flags, "emu", ranks, status=1, env=env, timeout=30)
    assert "the GPU has not advanced within 1 seconds" in line
    assert ranks == 1 or "rank 1 " in line


@pytest.mark.parametrize("ranks, flags", [(1, ""), (2, "--dp 2 --batch 2")])
def test_a_long_step_that_advances_layer_by_layer_goes_on(tmp_path, text, ranks, flags):
    """Attention takes a tenth of a second in each layer, and no transfer lies between them."""
    flags += f" {SHORT} --layers 15 --steps 1 --data {text} --timeout 1 --out {tmp_path}"
    train(flags, "emu", ranks, env={"EMU_SLOW": "100"})
    assert 45 * ranks / read_log(tmp_path)[0]["tokens_per_s"] > 3  # seconds


def test_setup_installs_no_nccl(tmp_path):
    """Beside a GPU and an nvcc, where make finds no NCCL."""
    tools = {"nvidia-smi": "echo GPU 0", "make": '[ "$3" != has-nccl ]', "apt-get": "exit 9"}
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output([ROOT / "scripts/setup", "build"], env=env, text=True)
    assert "no NCCL; docs/install.md" in output and "installing" not in output


@pytest.mark.skipif(not (BUILD / "cuda/train").exists(), reason="no nvcc, so no CUDA build")
def test_each_thread_of_adamw_makes_one_access_to_each_array(tmp_path):
    """With two, neighbouring threads would each touch half of a stretch at a time."""
    target = tmp_path / "model/kernels/update_cuda.cu.o"
    flags = [f"BUILD={tmp_path}", "GPU_ARCHS=80", f"NVCCFLAGS=--keep --keep-dir {tmp_path}"]
    subprocess.run(["make", "-sC", ROOT, "BACKEND=cuda", *flags, target], check=True)
    kernels = next(tmp_path.glob("*.ptx")).read_text().split(".entry ")
    (adamw,) = (kernel for kernel in kernels[1:] if "adamw" in kernel.split("(")[0])
    accesses = re.findall(r"\b(ld|st)\.(?:global\.)?(v\d)\.\w32", adamw)
    assert sorted(accesses) == [("ld", "v4")] * 4 + [("st", "v2")] + [("st", "v4")] * 3

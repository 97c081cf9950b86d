"""The CUDA source under hostile schedules, and when a call, a rank or a transfer fails."""

import hashlib
import re
from itertools import product

import pytest
from harness import BACKENDS, REFERENCE, SMALL, read_log, refused, run, train

# Two steps of two sequences, so that every buffer is used again.
SHORT = "--layers 1 --dim 32 --heads 2 --kv-heads 2 --head-dim 32 --ffn 32 --seq-len 45"
SHORT += " --batch 2 --steps 2"


def digest(folder):
    curve = [(step["loss"], step["grad_norm"]) for step in read_log(folder)]
    weights = (folder / "latest/model.safetensors").read_bytes()
    return hashlib.sha256(repr(curve).encode() + weights).hexdigest()


@pytest.mark.parametrize(
    "method, ranks, seeds",
    [
        ("ring", 3, 20),
        # Words are so short that a rank needs only its neighbours' keys, at steps 1 and 3.
        ("ring --doc-token 32 --seq-len 90 --batch 1", 4, 3),
        ("ulysses", 2, 20),
        ("hybrid --bitwise 4 --recompute", 4, 3),
    ],
    ids=["ring", "ring with an empty step", "ulysses", "bitwise"],
)
def test_all_schedules_give_one_hash(tmp_path, text, method, ranks, seeds):
    for seed in range(seeds):
        out = tmp_path / str(seed)
        flags = f"{SHORT} --data {text} --attention {method} --out {out}"
        train(flags, "emu", ranks, env={"EMU_SEED": str(seed)})
        assert digest(out) == digest(tmp_path / "0"), f"EMU_SEED={seed} gives other bits than 0"


def test_attention_kernels_ignore_the_warp_order_and_have_no_bank_conflicts():
    first, second = (
        run("tests/test_attention", "small flash", "emu", env=env).stdout
        for env in ({"EMU_SEED": "1", "EMU_BANKS": "2"}, {"EMU_SEED": "2"})
    )
    assert all(f" of {head_dim}," in first for head_dim in (32, 64, 128))
    assert re.fullmatch(r"emu: 0 bank conflicts in [1-9]\d* passes\n", first.removeprefix(second))


def test_dq_has_one_hash_in_any_order_of_blocks_and_with_either_shape_of_tile():
    """At head size 128, an A100 takes larger tiles than a card with 99 KiB, and so loads less."""
    hashes, loads = set(), {}
    for arch, seed in product(("80", "86"), "012"):
        env = {"EMU_ARCH": arch, "EMU_SEED": seed, "EMU_BANKS": "2"}
        output = run("tests/test_attention", "small pipes", "emu", env=env).stdout
        hashes.add(re.search(r"^[1-9]\d* cases, 0 failed .* hash (\w+)$", output, re.M)[1])
        loads[arch] = int(re.search(r"0 bank conflicts in (\d+) passes", output)[1])
    assert len(hashes) == 1, f"{len(hashes)} hashes"
    assert loads["80"] < loads["86"]


@pytest.mark.parametrize(
    "flags, ranks",
    [("", 1), ("--doc-token 32", 2), ("--attention hybrid --bitwise 4 --recompute", 4)],
)
def test_the_host_waits_once_a_step(text, flags, ranks):
    def waits(steps):
        arguments = f"{SHORT} --data {text} {flags} --steps {steps}"
        output = train(arguments, "emu", ranks, env={"EMU_WAITS": "1"}).stdout
        return sum(map(int, re.findall(r"the host waited (\d+) times", output)))

    assert waits(4) - waits(1) == 3 * ranks


def test_every_pass_of_the_ring_but_the_last_runs_beside_attention(text):
    flags = f"{SHORT} --data {text} --batch 1 --steps 1"
    output = train(flags, "emu", 3, env={"EMU_WAITS": "1"}).stdout
    # Forward, K/V twice. Backward, K/V, then both, then dK/dV; and once more to bring those home.
    assert re.findall(r"(\d+) transfers could run beside", output) == ["5"] * 3


def test_norms_of_more_rows_than_partial_sums():
    """Only the full-size cases have that many."""
    run("tests/test_ops", "norm", "emu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_large_messages_arrive_and_do_not_deadlock(tmp_path, ranks, backend):
    """A shard's K/V is 64 KiB or more, far past what MPI sends without waiting for the receiver."""
    flags = f"--init {REFERENCE}/llama --data {REFERENCE}/text.txt --lr 0 --steps 1"
    flags += f" --seq-len {64 * ranks} --chunk 16"  # the keys that matter are on other ranks
    train(f"{flags} --out {tmp_path}/split", backend, ranks, timeout=100)
    train(f"{flags} --out {tmp_path}/whole")
    (split,), (whole,) = read_log(tmp_path / "split"), read_log(tmp_path / "whole")
    assert split["loss"] == pytest.approx(whole["loss"], abs=1e-2)
    assert split["grad_norm"] == pytest.approx(whole["grad_norm"], rel=3e-2)


@pytest.mark.parametrize(
    "failure, cause",
    [
        ("cudaMalloc:1:3", "rank 1 .*CUDA: .*cudaMalloc"),
        ("launch:2:40", "rank 2 .*CUDA: .*launch"),
        ("cudaStreamSynchronize:0:2", "rank 0 .*CUDA: .*cudaStreamSynchronize"),
        ("cublasGemmEx:1:9", "rank 1 .*cuBLAS: .*cublasGemmEx"),
        ("ncclCommInitRank:2:1", "rank 2 .*NCCL: .*ncclCommInitRank"),
        ("ncclSend:1:9", "rank 1 .*NCCL: .*ncclSend"),
        ("ncclCommGetAsyncError:2:2", "rank 2 .*NCCL: .*a transfer"),
        ("die:1:9", "another rank died"),
        ("hang:1:9", "within 1 seconds: a rank, its GPU or the network"),
    ],
)
def test_one_failure_ends_all_ranks_with_one_line(text, failure, cause):
    killed, hung = failure.startswith("die"), failure.startswith("hang")
    flags = f"{SHORT} --data {text} --steps 100000" + " --timeout 1" * hung
    # By default mpirun leaves a second between SIGTERM and SIGKILL, which the harness takes away.
    env = {"EMU_FAIL": failure, "OMPI_MCA_odls_base_sigkill_timeout": str(int(killed))}
    line = refused(flags, "emu", 3, status=137 if killed else 1, env=env, timeout=60)
    assert re.search(cause, line)


def test_ranks_may_share_gpus(tmp_path, text):
    for gpus in (3, 2):
        flags = f"{SHORT} --data {text} --out {tmp_path}/{gpus}"
        output = train(flags, "emu", 3, env={"EMU_GPUS": str(gpus)}).stdout
        assert output.count("more ranks than GPUs") == (gpus < 3)
    assert digest(tmp_path / "2") == digest(tmp_path / "3")


def test_no_gpu_is_one_error_that_names_the_cpu_build(text):
    assert "BACKEND=cpu" in refused(f"--data {text}", "emu", 2, status=1, env={"EMU_GPUS": "0"})


def test_ranks_on_one_gpu_share_its_memory(text):
    flags = f"{SMALL} --data {text} --seq-len 16 --steps 1"
    memory = {"EMU_MEMORY": str(36 << 20)}  # cuBLAS takes 32 MiB, and a rank's model 2
    assert "offloads" not in train(flags, "emu", 2, env=memory).stdout
    assert "offloads" in train(flags, "emu", 2, env=memory | {"EMU_GPUS": "1"}).stdout

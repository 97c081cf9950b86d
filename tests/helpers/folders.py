"""Looks into a run's folder, and starts runs that are to be disturbed."""

import hashlib
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from harness import ENV, command, read_log, train
from processes import descendants, end, kill_all

TINY = "--layers 1 --dim 32 --heads 4 --kv-heads 2 --head-dim 32 --ffn 32 --seq-len 32 --threads 1"


ARRAYS = ["model.safetensors", "adamw.mean", "adamw.variance"]


ENDLESS = "--steps 1000000 --warmup 3"


def arrays(checkpoint):
    adapter = checkpoint / "adapter_model.safetensors"
    weights = adapter if adapter.exists() else checkpoint / ARRAYS[0]
    return [weights.read_bytes(), *((checkpoint / name).read_bytes() for name in ARRAYS[1:])]


def curve(folder):
    return [record | {"tokens_per_s": None, "time": None} for record in read_log(folder)]


def assert_same_run(folder, unbroken):
    assert curve(folder) == curve(unbroken)
    assert os.readlink(folder / "latest") == os.readlink(unbroken / "latest")
    assert arrays(folder / "latest") == arrays(unbroken / "latest")


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def snapshot(folder):
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in folder.rglob("*")}


def logged_steps(folder):
    log = folder / "log.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def train_under(prefix, flags, ranks=1, timeout=240):
    """Trains through another program, which sets up its limits."""
    argv = [*prefix, *command("train", flags, ranks=ranks)]
    return subprocess.run(argv, env=ENV, capture_output=True, text=True, timeout=timeout)


@contextmanager
def live_run(flags, out, ranks=1, past_step=None, backend="cpu"):
    """Starts a run, and waits until its log has gone past a step."""
    scratch = out.parent / "mpi"  # what a killed MPI leaves behind
    scratch.mkdir(exist_ok=True)
    env = ENV | dict.fromkeys(
        ["OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_btl_vader_backing_directory"], str(scratch)
    )
    console = out.parent / "console"
    argv = command("train", f"{flags} --out {out}", backend, ranks)
    with console.open("w") as file:
        process = subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + 240
        while past_step is not None and logged_steps(out) <= past_step:
            assert process.poll() is None and time.monotonic() < deadline, console.read_text()
            time.sleep(0.005)
        yield process
    finally:
        end(process)


def resume_on_a_full_disk(flags, out, ranks=1):
    """The disk is a tmpfs that only this run sees, with room for half of another checkpoint."""
    disk, kept = out.parent / "disk", len(list(out.glob("step-*")))
    disk.mkdir()
    size = (2 * kept + 1) * sum(map(len, arrays(out / "latest"))) // 2
    size += 20 * os.sysconf("SC_PAGESIZE")
    mount = ["unshare", "-rm", "sh", "-c", f"mount -t tmpfs -o size={size} tmpfs {disk}"]
    if not shutil.which("unshare") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this machine allows no private mounts")
    mount[-1] += f' && mv {out} {disk} && "$@"; status=$?; mv {disk}/out {out}; exit $status'
    return train_under([*mount, "sh"], f"{flags} --out {disk}/out --resume --keep 1", ranks, 100)


def freeze_in_a_save(process, out):
    while True:
        assert process.poll() is None
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if (out / ".partial").exists():
            return
        process.send_signal(signal.SIGCONT)
        time.sleep(0.001)


def kill_and_resume(folder, text, kills, ranks, seed, more=""):
    """Kills a run that saves at every step, again and again. Returns how many kills hit a save."""
    rng = random.Random(seed)
    flags, out, in_saves = f"{TINY} --data {text} {ENDLESS} {more}", folder / "killed", 0
    for kill in range(kills):
        starting = kill % 4 == 2
        past_step = None if starting else logged_steps(out)
        with live_run(f"{flags} --save-every 1 --resume", out, ranks, past_step) as process:
            time.sleep(rng.uniform(0, 0.2 * ranks if starting else 0.03))
            assert process.poll() is None, (folder / "console").read_text()
            if kill % 4 == 1 and ranks == 1:
                freeze_in_a_save(process, out)
            started = [process.pid, *descendants(process.pid)]
            kill_all([rng.choice(started)])
            with suppress(subprocess.TimeoutExpired):  # mpirun itself may deadlock after that
                process.wait(20)
        lock = ["flock", "--timeout", "60", out / ".lock", "true"]
        subprocess.run(lock, check=True)  # ranks outlive mpirun for a moment
        in_saves += (out / ".partial").exists()
    flags += f" --stop-after {logged_steps(out) + 2}"
    train(f"{flags} --out {out} --resume", ranks=ranks)
    train(f"{flags} --out {folder}/unbroken", ranks=ranks)
    assert_same_run(out, folder / "unbroken")
    assert len(names(out)) == 5  # two checkpoints, and nothing left over
    return in_saves


def steps_in(out):
    return sorted(int(path.name[5:]) for path in out.glob("step-*"))


def digest(folder):
    """Of a run's logged values, its last weights and AdamW's moments."""
    log = [(r["loss"], r["grad_norm"], r.get("val_loss")) for r in read_log(folder)]
    return hashlib.sha256(repr(log).encode() + b"".join(arrays(folder / "latest"))).hexdigest()

"""Every wait ends: those of a run for its ranks, those for a signal, and those of these tests."""

import os
import signal
import subprocess
import sys
import time

import pytest
from folders import TINY, live_run, steps_in
from harness import ENV, MPIRUN, ROOT, command, error_line, read_log, script, train


@pytest.fixture
def flags(tmp_path):
    """Token files, since those are opened anew for every window."""
    for name in ("train", "val"):
        (tmp_path / f"{name}.bin").write_bytes(bytes([7, 0, 9, 0, 200, 0]) * 2000)
    data = f"--data {tmp_path}/train.bin --val-data {tmp_path}/val.bin --val-windows 20"
    return f"{TINY} {data} --steps 12 --out {tmp_path}/out --resume"


@pytest.mark.parametrize("backend", ["cpu", "emu"])
@pytest.mark.parametrize(
    "how, path, after, more, logged",
    [
        ("freeze", "train.bin", 6, "", 2),
        ("freeze", ".partial/config.json", 1, "--fsdp all", 11),
        ("freeze", "step-1/adamw.mean", 1, "", 1),
        ("freeze", "val.bin", 30, "", 11),
        ("hang", ".partial/config.json", 1, "", 11),
    ],
    ids=["step", "save", "load", "validation", "disk"],
)
def test_a_frozen_rank_ends_the_run(
    tmp_path, flags, disturbed, backend, how, path, after, more, logged
):
    if "step-1" in path:
        train(f"{flags} --stop-after 1")
    env = {"DISTURB": how, "DISTURB_PATH": path, "DISTURB_AFTER": str(after)}
    env |= disturbed | {"DISTURB_PID": f"{tmp_path}/pid"}
    env |= {"DISTURB_LOG": f"{tmp_path}/out/log.jsonl"}
    done = train(f"{flags} {more} --timeout 2", backend, 2, status=1, env=env, timeout=40)
    assert "within 2 seconds" in error_line(done.stderr)
    # The log may grow later, since mpirun wakes the frozen rank in order to end it.
    assert f"disturbed after {logged} lines" in done.stderr


@pytest.mark.parametrize("backend", ["cpu", "emu"])
def test_a_slow_save_that_goes_on_is_no_fault(tmp_path, flags, disturbed, backend):
    env = disturbed | {"DISTURB": "slow", "DISTURB_PATH": str(tmp_path / "out")}
    train(f"{flags} --steps 1 --timeout 2", backend, 3, env=env)
    waited = (tmp_path / "out/latest").lstat().st_mtime - read_log(tmp_path / "out")[0]["time"]
    assert waited > 2.5


def test_a_rank_that_never_starts_ends_the_run(text):
    late = [":", "-np", "1", "sleep", "60"]
    argv = [*MPIRUN, "-np", "1", *command("train", f"{TINY} --data {text} --timeout 1"), *late]
    assert "--timeout" in error_line(script(argv, 1, env=ENV, stdin=subprocess.DEVNULL, timeout=30))


# ---- Signals ----


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "flags, sign, saved",
    [
        ("--data TEXT --steps 1 --sample 65536", "saved", [1]),
        ("--val-data TEXT --steps 0 --val-windows 99999", "notice", []),
        (
            "--data OTHER --val-data TEXT --steps 9 --val-every 1 --val-windows 99999",
            "training",
            [1],
        ),
    ],
    ids=["sampling", "evaluating", "validating"],
)
def test_a_signal_is_heard_between_forward_passes(tmp_path, text, ranks, flags, sign, saved):
    (tmp_path / "long.txt").write_text("a long text " * 2_000_000)
    flags = flags.replace("TEXT", f"{tmp_path}/long.txt").replace("OTHER", str(text))
    with live_run(f"{TINY} --seq-len 1k {flags}", tmp_path / "out", ranks) as process:
        while sign not in (tmp_path / "console").read_text():
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(0.5)
        process.send_signal(signal.SIGUSR1 if ranks > 1 else signal.SIGTERM)
        assert process.wait(20) == 75
    assert steps_in(tmp_path / "out") == saved
    assert not any("val_loss" in step for step in read_log(tmp_path / "out"))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one core")
@pytest.mark.parametrize("binding", ["core", "none"])
def test_binding_to_one_core_gets_a_notice(text, binding):
    argv = [*MPIRUN[:-1], binding, "-np", "1", *command("train", f"{TINY} --data {text} --steps 1")]
    console = subprocess.check_output(argv, env=ENV, text=True, timeout=60)
    assert ("--bind-to none" in console) == (binding == "core")


# ---- The tests' own waits ----

STUCK = """
import subprocess

def test_stuck():
    with subprocess.Popen(["sh", "-c", "trap '' TERM; setsid sleep 300 & echo $! >PID; wait"]):
        pass
"""


def test_a_test_that_waits_for_ever_fails_and_leaves_no_process(tmp_path):
    (tmp_path / "test_stuck.py").write_text(STUCK.replace("PID", f"{tmp_path}/pid"))
    (tmp_path / "conftest.py").symlink_to(ROOT / "tests/conftest.py")
    argv = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "--confcutdir", tmp_path]
    env = os.environ | {"CONTEXT_TEST_SECONDS": "1"}
    done = subprocess.run([*argv, tmp_path], env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "took more than 1 seconds" in done.stdout
    state = subprocess.getoutput(f"cat /proc/{int((tmp_path / 'pid').read_text())}/stat")
    assert "(sleep) S" not in state

import os
import shlex
import signal
import subprocess
import sys
import tempfile

import pytest
from harness import ROOT, error_line, write_text
from processes import adopt_orphans, descendants, kill_all

from context_tools import prepare

SECONDS = int(os.environ.get("CONTEXT_TEST_SECONDS", "400"))  # for any one test
HUB_CACHE = tempfile.TemporaryDirectory()  # the tests use neither the network nor the user's cache
os.environ |= {"HF_HOME": HUB_CACHE.name, "HF_HUB_OFFLINE": "1"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Bounds every wait of a test and of its fixtures, and leaves none of its processes behind."""

    def give_up(*_):
        kill_all(descendants(os.getpid()))
        pytest.fail(f"the test took more than {SECONDS} seconds")

    adopt_orphans()
    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, SECONDS, 10)  # again, if its clean-up waits too
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        kill_all(descendants(os.getpid()))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data") / "text.txt")


@pytest.fixture(scope="session")
def disturbed(tmp_path_factory):
    """The environment that preloads tests/preload/disturb.c."""
    library = tmp_path_factory.mktemp("preload") / "disturb.so"
    build = [os.environ.get("CC", "cc"), "-shared", "-fPIC", ROOT / "tests/preload/disturb.c"]
    subprocess.run([*build, "-o", library], check=True, timeout=60)
    return {"LD_PRELOAD": str(library)}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs prepare.py inside this process, in tmp_path, and returns its output or its error."""
    monkeypatch.chdir(tmp_path)

    def run(flags, status=0):
        monkeypatch.setattr(sys, "argv", ["prepare.py", "--out", "out", *shlex.split(flags)])
        if status == 0:
            prepare.main()
            return capsys.readouterr().out
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(SystemExit) as stopped:
            prepare.main()
        assert stopped.value.code == status and sorted(tmp_path.rglob("*")) == before
        return error_line(capsys.readouterr().err)

    return run


def pytest_unconfigure(config):
    """Ends the output with one plain line of counts."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and not hasattr(config, "workerinput"):
        passed, failed, errors, skipped = (
            len(reporter.stats.get(kind, [])) for kind in ("passed", "failed", "error", "skipped")
        )
        print(f"{passed} passed, {failed + errors} failed, {skipped} skipped")

"""What is wrong with the input of prepare or export, and how they end without a loss."""

import os
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .console import stop


class InputError(Exception):
    """A fault in the user's flags or files. The message names it and says what would work."""


class Unskipped(InputError):
    """An InputError whose message already suggests --skip-bad."""


class Faults:
    """Files and records that cannot be used end the run, or with --skip-bad are counted."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.counts: Counter[str] = Counter()
        self.examples: list[str] = []
        self.notes: set[str] = set()

    @contextmanager
    def caught(self, kind: str, where: object) -> Iterator[None]:
        try:
            yield
        except Unskipped:
            raise
        except InputError as error:
            if not self.skip:
                raise Unskipped(f"{where}: {error}; or skip such {kind} with --skip-bad") from None
            self.counts[kind] += 1
            if self.counts[kind] <= 5:
                self.examples.append(f"{where}: {error}")


class Run:
    """What a signal's handler must know. It cannot take a lock, since it may interrupt itself."""

    signalled = False
    publishing = False


def interrupt(*_: object) -> None:
    """A signal cuts short neither the clean-up after an earlier one, nor the last renames."""
    if not Run.signalled and not Run.publishing:
        Run.signalled = True
        raise KeyboardInterrupt


def stop_if_signalled() -> None:
    """Python's file objects can swallow a KeyboardInterrupt, or turn it into another error."""
    if Run.signalled:
        raise KeyboardInterrupt


@contextmanager
def cancellable() -> Iterator[None]:
    """SIGINT and SIGTERM end this with a KeyboardInterrupt, whatever a library makes of them."""
    Run.publishing = False
    heeded = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    except Exception:
        stop_if_signalled()
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        Run.signalled = False


@contextmanager
def reported(out: Path, outcome: str) -> Iterator[None]:
    """Ends a tool that writes to `out` with one line for any error. Signals let it clean up."""
    try:
        with cancellable():
            yield
    except InputError as error:
        stop(2, error)
    except OSError as error:
        problem = f"{error.filename or out}: {error.strerror}"
        stop(1, problem if Run.publishing else f"{problem}; {outcome}")
    except KeyboardInterrupt:
        stop(1, f"interrupted; {outcome}")


def begin_publishing(folder: Path) -> None:
    """Puts the folder's files on the disk. After this, it is too late to cancel the run."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    Run.publishing = True
    stop_if_signalled()

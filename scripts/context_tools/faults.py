"""What is wrong with the input of prepare or export, and how they end without a loss."""

import os
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from .console import stop

SIGNALLED = Event()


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


def interrupt(*_: object) -> None:
    SIGNALLED.set()
    raise KeyboardInterrupt


def stop_if_signalled() -> None:
    """Python's file objects can swallow a KeyboardInterrupt, or turn it into another error."""
    if SIGNALLED.is_set():
        raise KeyboardInterrupt


@contextmanager
def reported(out: Path, outcome: str) -> Iterator[None]:
    """Ends a tool that writes to `out` with one line for any error. Signals let it clean up."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        try:
            yield
        except Exception:
            stop_if_signalled()
            raise
    except InputError as error:
        stop(2, error)
    except OSError as error:
        stop(1, f"{error.filename or out}: {error.strerror}; {outcome}")
    except KeyboardInterrupt:
        stop(1, f"interrupted; {outcome}")


def sync_files(folder: Path) -> None:
    """The last step before a result is published, which a run that was cancelled never passes."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    stop_if_signalled()

"""Turns the signals that ask a process to stop into one `KeyboardInterrupt` that is never lost."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_REPEAT_SECONDS = 0.1
# An exception in one of these leaves the lock held, and a thread pool then never lets Python exit.
_LOCKING = (threading.Condition.__enter__.__code__, threading.Condition.__exit__.__code__)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Within the block, SIGTERM and SIGHUP raise `KeyboardInterrupt` as Ctrl-C does.

    Python discards an exception that is raised in a finalizer or a garbage-collection callback,
    and some imports catch every exception. So a timer raises it again whenever it is not being
    handled. While it is, as when a run is being saved, only a second Ctrl-C interrupts.
    A signal that the process ignores, as under `nohup`, stays ignored.
    """
    received = False

    def interrupt(number: int, frame: Any) -> None:
        nonlocal received
        if not received:
            received = True
            before[signal.SIGALRM] = signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
        if frame is not None and frame.f_code in _LOCKING:
            return
        if number == signal.SIGINT or not _is_being_handled():
            raise KeyboardInterrupt

    def report(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            report_before(unraisable)

    before: dict[int, Any] = {}
    report_before, sys.unraisablehook = sys.unraisablehook, report
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                before[number] = signal.signal(number, interrupt)
        yield
        if received:
            raise KeyboardInterrupt
    except Exception as error:
        # An interrupted extension module fails with an ImportError. A failure to save is shown.
        if received and not isinstance(error, OSError):
            raise KeyboardInterrupt from None
        raise
    finally:
        if received:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for each, handler in before.items():
            signal.signal(each, handler or signal.SIG_DFL)
        sys.unraisablehook = report_before


def _is_being_handled() -> bool:
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None

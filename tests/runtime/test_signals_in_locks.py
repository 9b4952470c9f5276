"""Where a signal's KeyboardInterrupt may be raised."""

import functools
import signal
import threading
import types

import pytest

from tff_adaptive.runtime.signals import interruptible


def test_a_signal_waits_until_a_condition_has_its_lock():
    lock = types.SimpleNamespace(acquire=None, release=None, __exit__=lambda *_: None)
    lock.__enter__ = functools.partial(signal.raise_signal, signal.SIGTERM)
    entered = False
    with pytest.raises(KeyboardInterrupt), interruptible(), threading.Condition(lock):
        entered = True
    assert entered

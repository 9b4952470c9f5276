"""A command stops on SIGTERM and SIGHUP, wherever they find it."""

import functools
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest

from tff_adaptive.runtime.signals import interruptible

COMMAND = """
import gc, os, signal, sys, time
from tff_adaptive.cli import command

def send(*_):
    os.kill(os.getpid(), int(sys.argv[2]))
    time.sleep(0.01)

def in_a_collection():
    gc.callbacks.append(lambda phase, _: phase == "start" and send())
    gc.collect()
    gc.callbacks.pop()

def in_a_finalizer():
    type("Doomed", (), {"__del__": send})()

def under_a_bare_except():
    try:
        send()
    except:
        pass

def in_an_extension_module():
    try:
        send()
    except BaseException:
        raise ImportError("initialization failed")

def again_while_saving():
    try:
        send()
    except KeyboardInterrupt:
        send()
        try:
            raise LookupError
        except LookupError:
            time.sleep(0.25)
        raise KeyboardInterrupt("Saved.")

def action(argv):
    globals()[argv[0]]()
    time.sleep(float(argv[2]))
    print("went on")

command.run(action)
"""


def run(where, number, seconds=60, prefix=()):
    command = [*prefix, sys.executable, "-c", COMMAND, where, str(int(number)), str(seconds)]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], **options)
    return ended.returncode, ended.stdout, ended.stderr.strip()


@pytest.mark.parametrize(
    "where", ["in_a_collection", "in_a_finalizer", "under_a_bare_except", "in_an_extension_module"]
)
def test_a_signal_is_not_lost_where_python_discards_exceptions(where):
    assert run(where, signal.SIGTERM) == (130, "", "Interrupted.")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_saving_is_not_interrupted(number):
    default = ["env", "--default-signal=HUP"]  # The tests may themselves run under nohup.
    assert run("again_while_saving", number, prefix=default) == (130, "", "Interrupted. Saved.")


def test_nohup_is_respected():
    assert run("send", signal.SIGHUP, 0, ["nohup"]) == (0, "went on\n", "")


def test_a_signal_waits_until_a_condition_has_its_lock():
    lock = types.SimpleNamespace(acquire=None, release=None, __exit__=lambda *_: None)
    lock.__enter__ = functools.partial(signal.raise_signal, signal.SIGTERM)
    entered = False
    with pytest.raises(KeyboardInterrupt), interruptible(), threading.Condition(lock):
        entered = True
    assert entered

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

import pytest

from tff_adaptive.runtime.process import tune_process

# The settings that the commands use. TF_ENABLE_ONEDNN_OPTS=0 runs the tests without oneDNN.
tune_process()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def pytest_configure():
    """Moves the tests into a network of their own, with loopback alone, where Linux allows it."""
    if is_offline():
        return
    user, group = os.geteuid(), os.getegid()
    unshare = ctypes.CDLL(None).unshare
    if unshare(CLONE_NEWNET) != 0:
        # Ubuntu grants the namespace but not the right to raise its loopback.
        restricted = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        if restricted.exists() and restricted.read_text().strip() == "1":
            return
        if unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
            return
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def is_offline():
    """Whether there is no route to another machine."""
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    ipv6 = Path("/proc/self/net/if_inet6")
    addresses = ipv6.read_text().splitlines() if ipv6.exists() else []
    return not routes and all(line.split()[-1] == "lo" for line in addresses)


@pytest.fixture(scope="session")
def private_network():
    """For tests that start a server which listens on every interface, as TFF's worker does."""
    if not is_offline():
        pytest.skip("needs a network namespace, which this system does not allow")


@pytest.fixture(scope="session")
def local_context():
    """Runs TFF in this process, so that no test starts TFF's worker by accident."""
    from tff_adaptive.runtime.local import set_local_execution_context

    set_local_execution_context()


@pytest.fixture(scope="session")
def on_stock_tff(private_network):
    """Returns a function whose `with` block runs computations on TFF's own worker."""
    import tensorflow_federated as tff

    from tff_adaptive.runtime.stock import stock_context

    with stock_context() as context:
        yield lambda: tff.framework.get_context_stack().install(context)

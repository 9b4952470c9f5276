"""Each of these fails if an upgrade of Ray changes a private API that the package uses.

`test_ray_connection.py` starts a real node, and checks that it has no dashboard or agent.
"""

import inspect
import os
import re
from pathlib import Path

import pytest

import tff_adaptive

pytest.importorskip("ray")
from ray._private import node, ray_constants, services, worker

from tff_adaptive.runtime.ray import internals


def test_the_driver_keeps_a_loopback_address_and_uploads_nothing(monkeypatch):
    from ray._private.runtime_env import uv_runtime_env_hook

    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "192.0.2.1")
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "x.py"])
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)

    def effects():
        uploads = worker._maybe_modify_runtime_env(None, True)
        return services.canonicalize_bootstrap_address("127.0.0.1:7000"), bool(uploads)

    with internals.driver_settings():
        assert effects() == ("127.0.0.1:7000", False)
    assert effects() == ("192.0.2.1:7000", True)


def test_a_node_starts_its_dashboard_and_agent_where_they_are_left_out():
    source = inspect.getsource(node.Node)
    assert source.count("services.start_api_server(") == 1 and "self.start_api_server(" in source
    assert "services.start_api_server(" in inspect.getsource(node.Node.start_api_server)
    assert "services.start_raylet(" in inspect.getsource(node.Node.start_raylet)
    raylet = inspect.getsource(services.start_raylet)
    assert internals._AGENT_FLAG in raylet and " start_ray_process(" in raylet


def test_a_driver_sends_a_token_where_ray_began_without(monkeypatch):
    modes, raylet = internals._raylet.AuthenticationMode, internals._raylet
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    internals.require_token()
    assert raylet.get_authentication_mode() == modes.DISABLED
    monkeypatch.delenv("RAY_AUTH_MODE")
    internals.require_token()
    assert raylet.get_authentication_mode() == modes.TOKEN
    assert os.environ["RAY_AUTH_MODE"] == "token"


def test_the_token_is_read_again(monkeypatch):
    tokens = internals._raylet.AuthenticationTokenLoader.instance()
    with monkeypatch.context() as patch:
        for token in ("first", "second"):
            patch.setenv("RAY_AUTH_TOKEN", token)
            internals.forget_token()
            assert tokens.get_raw_token(True) == token
    internals.forget_token()


def test_no_other_module_uses_rays_private_api_and_none_uses_mock():
    texts = {path: path.read_text() for path in Path(tff_adaptive.__file__).parent.rglob("*.py")}
    users = [path for path, text in texts.items() if re.search(r"\bray\._", text)]
    assert users == [Path(internals.__file__)]
    assert not [path for path, text in texts.items() if "unittest" in text]

"""Every use of Ray's private API. `tests/runtime/test_ray_internals.py` fails if one changes.

`ray start` and `ray.init` always start the dashboard's process. Even with the dashboard and usage
reporting turned off, it contacts cloud metadata addresses, and after `ray start` it tells Ray's
server that reporting is off. Each node also runs the dashboard's agent. No public option prevents
either, so nodes are started through Ray's private `Node`.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

from ray._private import accelerators, node, parameter, ray_constants, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

_raylet: Any = importlib.import_module("ray._raylet")  # Its type stubs leave out what is used here.
_DRIVER_SETTINGS = {
    # Ray would swap a loopback address for the one on the route to 8.8.8.8.
    "ENABLE_RAY_CLUSTER": False,
    # Under `uv run`, it would upload the working folder, with any run's secret in it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    # It would report SIGTERM, on which a run saves itself, as a crash.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
}
_AGENT_FLAG = "--dashboard_agent_command="
# A raylet requires an agent, and ends if that does. This one only waits for the raylet to end.
_IDLE_AGENT = _AGENT_FLAG + 'sh -c "read _" idle'


@contextlib.contextmanager
def driver_settings() -> Iterator[None]:
    """Applies, for `ray.init`, settings that Ray reads from the environment only on import."""
    before = {name: getattr(ray_constants, name) for name in _DRIVER_SETTINGS}
    vars(ray_constants).update(_DRIVER_SETTINGS)
    try:
        yield
    finally:
        vars(ray_constants).update(before)


def require_token() -> None:
    """Has this process and its children use a token, unless `RAY_AUTH_MODE` says otherwise.

    Before 2.61, Ray's default is to admit all, and a driver that is given an address sends none.
    """
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    _raylet.Config.initialize("")  # Ray read the variable when it was imported.


def forget_token() -> None:
    """Makes Ray read its authentication token again."""
    _raylet.AuthenticationTokenLoader.instance().reset_cache()


def has_local_node() -> bool:
    """Returns whether a Ray node runs on this machine."""
    return bool(services.find_node_ids())


class Node(node.Node):
    """A running node with no dashboard or agent. It needs a process of its own."""

    def __init__(self, head: bool, system_config: dict[str, Any], **parameters: Any) -> None:
        require_token()
        ensure_token_if_auth_enabled(create_token_if_missing=False)
        ray_parameters = parameter.RayParams(
            # With counts given, Ray does not look for TPUs, which would query cloud metadata.
            num_gpus=0,
            resources=dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0),
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            _system_config=dict(system_config) if head else None,
            **parameters,
        )
        if not hasattr(node.Node, "start_api_server"):
            raise RuntimeError("This version of Ray would start its dashboard.")
        super().__init__(ray_parameters, head=head, shutdown_at_exit=False, spawn_reaper=True)

    def start_api_server(self, **_: Any) -> None:
        """Leaves out the dashboard."""

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        # The raylet waits to learn the agent's ports, where -1 is none.
        for name in (
            _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
            _raylet.METRICS_AGENT_PORT_NAME,
            _raylet.METRICS_EXPORT_PORT_NAME,
        ):
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, -1)
        start = services.start_ray_process

        def with_idle_agent(command: list[str], *rest: Any, **keywords: Any) -> Any:
            words = [_IDLE_AGENT if word.startswith(_AGENT_FLAG) else word for word in command]
            return start(words, *rest, **keywords)

        # Ray builds and runs the raylet's command in one function, with no argument for the agent.
        services.start_ray_process = with_idle_agent  # type: ignore[assignment]
        try:
            super().start_raylet(*arguments, **options)
        finally:
            services.start_ray_process = start

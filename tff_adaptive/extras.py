"""Says which optional extra to install."""

import importlib.util

from tff_adaptive.errors import UserError


def require(extra: str, purpose: str, *modules: str) -> None:
    """Refuses `purpose` unless the modules that come with the extra are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"{purpose} needs {module}, which is not installed. Install the extra "
                f"tff-adaptive[{extra}], as docs/install.md shows. `make setup` includes it."
            )

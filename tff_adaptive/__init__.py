"""Adaptive federated learning with client-level differential privacy.

The names in `__all__` are the public interface. Every submodule is private.
"""

import lazy_loader

__version__ = "0.3.0"
# `__init__.pyi` lists the names. Each is imported on first use, since TFF takes seconds to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""`accelerate`, `lightning` and `trainer`. Each loads, and imports its framework, on first use."""

from importlib import import_module
from types import ModuleType

__all__ = ["accelerate", "lightning", "trainer"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")

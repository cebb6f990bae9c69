"""Hook specifications and the registry of plugins. `hooks` is the manual for writing one, and `sdk` has its names."""

from tilebridge.plugins.discovery import registry
from tilebridge.plugins.hooks import INTERFACE, hookimpl

register = registry.register
unregister = registry.unregister
block = registry.block

__all__ = ["INTERFACE", "block", "hookimpl", "register", "registry", "unregister"]

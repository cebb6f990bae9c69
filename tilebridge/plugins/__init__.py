"""Hook specifications and the registry of plugins. `hooks` is the manual for writing one."""

from tilebridge.plugins.discovery import registry
from tilebridge.plugins.hooks import hookimpl

register = registry.register
unregister = registry.unregister

__all__ = ["hookimpl", "register", "registry", "unregister"]

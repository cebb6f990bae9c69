"""Hook specifications and the registry of plugins. `hooks` is the manual for writing one."""

from tilebridge.plugins.hooks import hookimpl
from tilebridge.plugins.discovery import registry

register = registry.register
unregister = registry.unregister

__all__ = ["hookimpl", "register", "registry", "unregister"]

"""Hook specifications and the registry of plugins."""

"""Frontends turn a source object into the tile level of the IR."""

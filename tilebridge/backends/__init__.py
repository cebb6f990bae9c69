"""Backends turn the lowered IR into something that runs."""

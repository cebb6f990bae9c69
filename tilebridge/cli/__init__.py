"""The `tilebridge` command."""

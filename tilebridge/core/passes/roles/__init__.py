"""Kernels that are scheduled by hand: groups of threads with roles, and barriers between them.

Where the target has signals and the roles are whole waves, `concurrent` lowers each role like a kernel of its own.
Otherwise `merge` makes one program of them, which any target can run.
"""

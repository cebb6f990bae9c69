"""The simulator: runs any GPU target's thread level on NumPy, and stops at the first race, hang or stray access.

`launch` cuts a grid into batches of blocks, and `scheduler` runs a batch: its threads move through the steps that
`program` made of the kernel, in frames of all those that stand at the same step.
"""

from tilebridge.backends.sim.launch import run
from tilebridge.backends.sim.profile import Profile
from tilebridge.backends.sim.settings import Settings, configure

__all__ = ["Profile", "Settings", "configure", "run"]

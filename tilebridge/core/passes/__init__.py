"""The passes that take a kernel from tile level to thread level. `core.lowering` lists them in order."""

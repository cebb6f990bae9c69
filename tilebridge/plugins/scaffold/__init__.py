"""A tilebridge backend that runs on the host: `printer` writes C, and `plugin` compiles and launches it."""

"""A GPU kernel compiler: tile programs enter one IR and leave through a backend plugin."""

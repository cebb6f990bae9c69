"""From a program to a call: compiling, caching, checking arguments and launching."""

"""The Triton bridge. Triton parses and specialises a kernel; from its TTIR on, the IR and the passes are ours.

`ttir` and `mlir` fetch and read the text, `importer` turns it into a program, and `compiled` and `bridge` launch that.
Only `ttir`, `arguments`, `bridge` and `takeover` import Triton.
"""

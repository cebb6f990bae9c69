"""The tile DSL. A function's AST is rewritten and then executed, and each operation appends to the tile IR.

`rewrite` turns control flow and assignments into calls on a `frames.Frame`. `builder` holds the statements made so far.
`values` and `buffers` are what user code computes with. The other modules are the operations of `tilebridge.language`.
"""

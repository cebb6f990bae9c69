"""The `cpu` backend: native code for host arrays, through the LLVM that apache-tvm bundles.

A core runs one block at a time, as a single thread. `lowering` lists the steps that make a block such a program, `emit`
prints it as LLVM IR with explicit vectors, `toolchain` has TVM compile and load that, and `launch` shares out the grid.
"""

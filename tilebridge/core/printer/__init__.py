"""The IR as text. A program prints as tile DSL source that compiles again, and that text is also its cache key.

The text is the same in every process, and its length is linear in the size of the expression graph.
"""

from tilebridge.core.printer import signals  # noqa: F401  It registers its statements.
from tilebridge.core.printer.expressions import print_expression
from tilebridge.core.printer.programs import print_kernel, print_program

__all__ = ["print_expression", "print_kernel", "print_program"]

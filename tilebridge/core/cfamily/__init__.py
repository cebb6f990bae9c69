"""Prints thread-level kernels as source in a language of the C family.

A backend subclasses `Dialect` for its scalars and `Printer` for its functions, and joins the results with
`Dialect.source`. The defaults are portable C99, so it overrides only what its language lacks or does faster.
"""

from tilebridge.core.cfamily.dialect import Dialect
from tilebridge.core.cfamily.names import string_literal, symbol
from tilebridge.core.cfamily.printer import Printer
from tilebridge.core.cfamily.terms import TYPE_NAMES, Term, binary, call, choose, converted, literal, verbatim

__all__ = [
    "TYPE_NAMES",
    "Dialect",
    "Printer",
    "Term",
    "binary",
    "call",
    "choose",
    "converted",
    "literal",
    "string_literal",
    "symbol",
    "verbatim",
]

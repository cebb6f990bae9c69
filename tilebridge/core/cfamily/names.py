"""Users' names and text, made safe for generated source.

Every name that comes from a user ends in one underscore and starts with a letter. No keyword, macro, library function
or name of our own has that form, so no list of reserved words is needed.

>>> names = Names()
>>> [names.fresh(name) for name in ("int", "int", "größe", "__half", "2")]
['int_', 'int2_', 'gro_e_', 'half_', 'v2_']
"""

from __future__ import annotations

import re
import unicodedata

from tilebridge.core.ir import ThreadKernel

_LONGEST_NAME = 64


def _stem(name: str) -> str:
    letters = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    stem = "_".join(re.findall("[A-Za-z0-9]+", letters[:_LONGEST_NAME]))
    return stem if stem[:1].isalpha() else f"v{stem}"


def symbol(position: int, kernel: ThreadKernel) -> str:
    """The name of the function for a program's kernel at this position."""
    return f"{_stem(kernel.name)}_kernel{position}"


class Names:
    """Hands out the distinct names of one function."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}
        self._temporaries = 0

    def fresh(self, wanted: str) -> str:
        stem = _stem(wanted)
        while True:
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}{count if count > 1 else ''}_"
            if name not in self._taken:
                self._taken.add(name)
                return name

    def temporary(self) -> str:
        self._temporaries += 1
        return f"t{self._temporaries}"


def string_literal(text: str) -> str:
    r"""`text` in UTF-8. A NUL would end the string early, so it shows as `\0`."""
    encoded = text.replace("\0", "\\0").encode(errors="backslashreplace")
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in encoded)
    return f'"{"".join(plain)}"'

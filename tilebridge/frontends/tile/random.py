"""Each thread's stream of random numbers: Philox 4x32-10 (Salmon et al., SC 2011), numbered as cuRAND numbers it."""

from __future__ import annotations

import math
from typing import Any

from tilebridge.core import ir
from tilebridge.core.ir import Space
from tilebridge.frontends.tile import kernels, scalars, values
from tilebridge.frontends.tile.allocation import allocate
from tilebridge.frontends.tile.buffers import Tile
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.control import Branch
from tilebridge.frontends.tile.dtypes import dtype
from tilebridge.frontends.tile.positions import invalid, unsupported
from tilebridge.frontends.tile.values import Value

_PHILOX = "curandStatePhilox4_32_10_t"
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SEED, _SEQUENCE, _POSITION = range(3)
_WORD, _WIDE = dtype("uint32"), dtype("uint64")


def _refill(state: Any, words: Tile) -> None:
    """Computes the four words around the stream's position."""
    counter = [half for wide in (state[_POSITION] >> 2, state[_SEQUENCE]) for half in (_WORD(wide), _WORD(wide >> 32))]
    key = [_WORD(state[_SEED]), _WORD(state[_SEED] >> 32)]
    for _ in range(10):
        a, b = (_WIDE(word) * _WIDE(factor) for word, factor in zip(counter[::2], _MULTIPLIERS, strict=True))
        mixed = (_WORD(b >> 32) ^ counter[1] ^ key[0], _WORD(b), _WORD(a >> 32) ^ counter[3] ^ key[1], _WORD(a))
        counter = list(map(scalars.let, mixed))
        key = [word + _WORD(step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    for position, word in enumerate(counter):
        words[position] = word


def rng_init(seed: object, seq: object = None, off: object = 0, generator: str = _PHILOX) -> None:
    """Starts this thread at number `off` of stream `seq`, which by default is its place along the grid's first axis."""
    if generator != _PHILOX:
        raise unsupported(f"the generator {generator} is not supported", f"Use {_PHILOX}.")
    if seq is None:
        seq = kernels.get_block_binding() * kernels.get_thread_extent() + kernels.get_thread_binding()
    state, words = allocate("stream", Space.LOCAL, 3, _WIDE), allocate("words", Space.LOCAL, 4, _WORD)
    state[_SEED], state[_SEQUENCE], state[_POSITION] = seed, seq, off
    _refill(state, words)
    current().kernel("T.rng_init").random = state, words


def rng_rand() -> Value:
    """The stream's next uint32."""
    builder = current()
    if (stream := builder.kernel("T.rng_rand").random) is None:
        raise invalid("there is no stream of random numbers yet", "Call T.rng_init first.")
    state: Any = stream[0]
    lane, word = values.offset(state[_POSITION] & 3), stream[1].read((ir.const(3),))
    for position in range(3):
        word = ir.select(lane.equals(position), stream[1].read((ir.const(position),)), word)
    result = scalars.let(Value(word))
    state[_POSITION] += 1
    branch = Branch(builder, state[_POSITION] & 3 == 0)
    branch.then()
    _refill(*stream)
    branch.otherwise()
    branch.close()
    return result


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """Uniform in (0, 1], or standard normal."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise invalid(f"there are no {dist} random numbers of {bit} bits", "They are uniform or normal, of 32 or 64.")
    real = dtype(f"float{bit}")
    if dist == "normal":
        radius = scalars.sqrt(-2 * scalars.log(rng_rand_float(bit)))
        return radius * scalars.cos(real(2 * math.pi) * rng_rand_float(bit))
    whole, bits = (rng_rand(), 32) if bit == 32 else (_WIDE(rng_rand()) ^ _WIDE(rng_rand()) << 21, 53)
    return real(whole) * 2.0**-bits + 2.0 ** -(bits + 1)

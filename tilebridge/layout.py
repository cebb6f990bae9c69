"""Layouts for `T.annotate_layout`. Those made here are hints: the compiler chooses swizzles and fragments itself."""

from __future__ import annotations

from typing import NoReturn

from tilebridge.frontends.tile.layouts import Layout, LayoutHint
from tilebridge.frontends.tile.unbuilt import refuse

Fragment = LayoutHint
make_swizzled_layout = LayoutHint
make_mma_swizzle_layout = LayoutHint
make_gemm_fragment_8x8 = make_gemm_fragment_8x8_transposed = LayoutHint
make_linear_layout = LayoutHint
make_wgmma_swizzled_layout = LayoutHint
make_full_bank_swizzled_layout = LayoutHint
make_half_bank_swizzled_layout = LayoutHint
make_quarter_bank_swizzled_layout = LayoutHint

__all__ = [
    "Fragment",
    "Layout",
    "make_full_bank_swizzled_layout",
    "make_gemm_fragment_8x8",
    "make_gemm_fragment_8x8_transposed",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_mma_swizzle_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_wgmma_swizzled_layout",
]


def __getattr__(name: str) -> NoReturn:
    raise refuse("tilebridge.layout", name, __all__)

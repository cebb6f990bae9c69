import numpy as np
import pytest

import tilebridge

SIZES = {"b": 3, "i": 17, "j": 29, "k": 5}


@pytest.mark.parametrize("target", ["cpu", "sim:cuda:sm_80"])
@pytest.mark.parametrize("text", ["ik,kj->ij", "bik, bjk -> bji", "ii->i", "ij->", "i,j,k->kji"])
def test_it_matches_numpy(target, text):
    random, terms = np.random.default_rng(0), text.partition("->")[0].split(",")
    operands = [np.float32(random.integers(-4, 5, [SIZES[letter] for letter in term.strip()])) for term in terms]
    np.testing.assert_array_equal(tilebridge.compile(text, target=target)(*operands), np.einsum(text, *operands))


def test_shapes_must_agree():
    with pytest.raises(tilebridge.TileError, match="operand1"):
        tilebridge.compile("ik,kj->ij")(np.ones((2, 3), np.float32), np.ones((4, 2), np.float32))


@pytest.mark.parametrize("text", ["i->j", "i->ii", "...i->i"])
def test_a_malformed_string_is_refused(text):
    with pytest.raises(tilebridge.TileError, match=text.replace(".", r"\.")):
        tilebridge.compile(text)

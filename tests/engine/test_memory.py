from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidet.engine.memory import pack, pack_alike


@pytest.mark.parametrize("place", [pack, pack_alike])
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4), st.integers(1, 3)), max_size=20).map(sorted))
def test_blocks_that_are_alive_together_share_no_byte(place, blocks):
    sizes = {str(index): size for index, (_, _, size) in enumerate(blocks)}
    lives = {str(index): (born, born + age) for index, (born, age, _) in enumerate(blocks)}
    offsets = place(sizes, lives)
    for a, b in combinations(sizes, 2):
        apart = offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]
        assert apart or lives[a][1] < lives[b][0]


def test_a_block_takes_the_place_of_a_dead_one_of_its_size():
    offsets = pack_alike({"large": 3, "first": 2, "second": 2}, {"large": (0, 1), "first": (1, 2), "second": (3, 4)})
    assert offsets["first"] == offsets["second"] == 3

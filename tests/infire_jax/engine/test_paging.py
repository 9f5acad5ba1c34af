from infire_jax.engine.paging import Paging

SCOUT = Paging.of(64, [8192, 8192, 8192, None] * 12)


def test_each_global_layer_of_scout_shares_its_array_with_three_chunked_ones():
    assert SCOUT.chunks == (None, 8192, 8192, 8192)
    assert SCOUT.seats(range(4, 12)) == [(1, 0), (2, 0), (3, 0), (0, 0), (1, 1), (2, 1), (3, 1), (0, 1)]
    assert [SCOUT.arrays(layers) for layers in (range(48), range(24), range(2, 26), range(25))] == [
        12,
        6,
        6,
        7,
    ]


def test_a_sequence_of_scout_takes_its_global_tokens_and_one_chunk():
    page_bytes = 12 * 64 * 2 * 8 * 128 * 2
    assert SCOUT.pages_for(2**20) * page_bytes == 2**20 * 49_152 + 1.125 * 2**30
    assert SCOUT.capacity(SCOUT.pages_for(2**20)) == 2**20
    assert SCOUT.capacity(32 * SCOUT.pages_for(2**16) + 31, sequences=32) == 32 * 2**16
    assert [SCOUT.capacity(pages) for pages in (-1, 3, 4)] == [0, 0, 64]


def test_layers_of_one_kind_have_one_table():
    assert Paging.of(16, [None] * 3) == Paging.of(16, [32] * 3) == Paging(16)
    assert Paging(16).seats(range(5, 7)) == [(0, 0), (0, 1)]

from infire_jax.contracts.cache_spec import FULL, CacheSpec
from infire_jax.scheduler.cache_groups import CacheGroups, Placement

CHUNKED, WINDOWED = CacheSpec(chunk=8192), CacheSpec(window=4096)
SCOUT = CacheGroups.of(64, [CHUNKED, CHUNKED, CHUNKED, FULL] * 12, 512)


def test_each_global_layer_of_scout_shares_its_array_with_three_chunked_ones():
    assert SCOUT.specs == (FULL, CHUNKED, CHUNKED, CHUNKED)
    assert [each[:2] for each in SCOUT.placements(range(4, 12))] == [
        (1, 0),
        (2, 0),
        (3, 0),
        (0, 0),
        (1, 1),
        (2, 1),
        (3, 1),
        (0, 1),
    ]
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
    assert [CacheGroups.of(16, [spec] * 3, 512).specs for spec in (FULL, WINDOWED)] == [(FULL,), (WINDOWED,)]
    assert CacheGroups.of(16, [FULL] * 8, 512).placements(range(5, 7)) == [Placement(0, 0), Placement(0, 1)]


def test_a_sequence_of_mistral_takes_its_window_and_one_step_however_long_it_is():
    groups = CacheGroups.of(64, [WINDOWED] * 32, 512)
    assert [groups.pages_for(length) for length in (100, 4096, 32768)] == [2, 64, 64 + 8 + 1]
    assert [groups.longest(pages, 32768) for pages in (72, 73)] == [72 * 64, 32768]


def test_a_pool_for_many_tokens_is_not_cut_to_one_window_or_chunk():
    for spec in (WINDOWED, CHUNKED):
        groups = CacheGroups.of(64, [spec] * 32, 512)
        assert (groups.pages_to_hold(64_000), groups.capacity(1000)) == (1000, 64_000)


def test_a_rare_kind_of_layer_does_not_multiply_the_tables():
    assert CacheGroups.of(64, [FULL] + [WINDOWED] * 27, 512).specs == (FULL, *[WINDOWED] * 7)
    assert CacheGroups.of(64, [FULL] * 27 + [WINDOWED], 512).specs == (FULL,)


def test_smaller_pages_lie_side_by_side_in_an_arrays_page():
    groups = CacheGroups.of(64, [WINDOWED, WINDOWED, FULL] * 2, 512, sizes=[2048, 2048, 1024] * 2)
    assert (groups.page_bytes, groups.specs) == (2048, (FULL, *[WINDOWED] * 4))
    assert groups.placements(range(6))[2::3] == [Placement(0, 0, 0, 2), Placement(0, 0, 1, 2)]
    assert groups.stage_page_bytes(range(6)) == 2048


def test_what_a_layer_gives_up_does_not_depend_on_how_a_mesh_cuts_its_heads():
    specs = [FULL] * 9 + [WINDOWED]
    for sizes in ([512] * 9 + [1024], [512] * 10):
        groups = CacheGroups.of(64, specs, 512, sizes)
        assert [groups.specs[layer.table] for layer in groups.layers] == [FULL] * 10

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


def test_the_state_of_qwen35_27b_wastes_under_two_percent_of_its_pages():
    specs, parts = [*[CacheSpec(state=True)] * 3, FULL] * 16, [(48, 128), (16, 15)]
    for page_size, pages in ((64, 38), (16, 150)):
        groups = CacheGroups.of(page_size, specs, 512, [page_size * 4096] * 64, parts)
        assert (groups.specs, groups.arrays(range(64)), groups.state_pages) == ((FULL,), 16, pages)
        assert pages * groups.stage_page_bytes(range(64)) < 1.02 * 48 * (48 * 128 + 16 * 15) * 512
        assert groups.pages_for(page_size + 1) == pages + 2
        assert groups.capacity(16 * (pages + 3), sequences=16) == 16 * 3 * page_size


def test_heads_of_a_state_neither_overlap_nor_cross_a_page_which_grows_to_hold_one():
    specs, parts = [*[CacheSpec(state=True)] * 3, FULL] * 6, [(5, 3), (3, 7), (4, 1)]
    groups = CacheGroups.of(16, specs, 512, [2048] * 24, parts)
    assert (groups.page_bytes, groups.arrays(range(24)), groups.state.places) == (4096, 3, 6)
    heads = [
        range(first, first + rows)
        for place in groups.state.firsts
        for firsts, (_, rows) in zip(place, parts, strict=True)
        for first in firsts
    ]
    assert len({row for head in heads for row in head}) == 6 * (15 + 21 + 4)
    assert all(head[0] // 8 == head[-1] // 8 < groups.state_pages for head in heads)


def test_the_five_full_layers_of_gemma4_fill_three_arrays():
    specs = [*[CacheSpec(window=1024)] * 5, FULL] * 5
    groups = CacheGroups.of(64, specs, 512, [2**19 if spec.window else 2**18 for spec in specs])
    assert (len(groups.specs), groups.stage_page_bytes(range(30))) == (10, 3 * 2**19)


def test_an_indexers_keys_take_only_their_own_bytes():
    groups = CacheGroups.of(64, [FULL] * 8, 512, [73_728] * 8, index_sizes=[16_384, 0, 0, 0] * 2)
    assert groups.stage_page_bytes(range(4, 8)) == 4 * 73_728 + 16_384

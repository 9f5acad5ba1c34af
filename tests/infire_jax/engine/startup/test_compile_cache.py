"""A damaged entry, as a full disk or a kill leaves it."""

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from infire_jax.engine.startup.compile_cache import use_compile_cache

SETTINGS = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")


@pytest.fixture(params=["ours", "the user's"])
def cache(request, tmp_path, monkeypatch):
    before = {name: jax.config.values[name] for name in SETTINGS}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update(SETTINGS[0], None if request.param == "ours" else str(tmp_path))
    jax.config.update(SETTINGS[1], 0)
    compilation_cache.reset_cache()
    use_compile_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def run():
    """Returns whether the program came from the cache."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        assert jax.jit(lambda x: x * 3 + 1)(np.arange(3)).tolist() == [1, 4, 7]
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_truncated_entry_is_replaced(cache, kept, recwarn):
    assert not run()
    (entry,) = cache.rglob("*-cache")
    whole = entry.read_bytes()
    entry.write_bytes(whole[: int(kept * len(whole))])
    assert [run(), run()] == [False, True]
    assert [str(each.message) for each in recwarn] == []

import types

import jax
import pytest


@pytest.fixture
def launches(monkeypatch):
    """Each launch of a compiled program, with the bytes of each array that was uploaded for it."""
    seen, put, call, device_put = [], [], jax.stages.Compiled.__call__, jax.device_put

    def uploads(tree):
        return [leaf.nbytes for leaf in jax.tree.leaves(tree) if not isinstance(leaf, jax.Array)]

    def counted_call(program, *arguments):
        seen.append(types.SimpleNamespace(program=program, uploads=put + uploads(arguments), given=arguments))
        put.clear()
        return call(program, *arguments)

    def counted_put(tree, *arguments, **keywords):
        put.extend(uploads(tree))
        return device_put(tree, *arguments, **keywords)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", counted_call)
    monkeypatch.setattr(jax, "device_put", counted_put)
    return seen

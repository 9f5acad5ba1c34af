import jax
import numpy as np

from infire_jax.engine.startup.compile_cache import use_compile_cache
from infire_serve.operations.compilations import compilations, start_counting


def test_any_program_that_jax_needs_counts_once_even_from_the_disk_cache():
    use_compile_cache()
    start_counting()
    start_counting()
    before, counts = compilations(), []
    for _ in ("compiled", "from the disk"):
        program = jax.jit(lambda x: x * 3 + 7)
        for _ in range(2):
            program(np.ones(5, np.float32))
            counts.append(compilations() - before)
    assert counts == [1, 1, 2, 2]

"""The engine: a loaded model, and the thread that serves requests with it."""

import weakref

from infire_jax.engine.config import EngineConfig
from infire_jax.engine.contract import EngineStats, Request, Sink, Ticket
from infire_jax.engine.loop import Loop
from infire_jax.engine.pages import PageAllocator
from infire_jax.engine.scheduler import Limits, Scheduler
from infire_jax.engine.startup import start
from infire_jax.errors import ConfigError
from sharding import ShardingError
from unweight.backend import Backend

# The tokens from which a step is bound by arithmetic rather than by reading the weights.
LEAST_MICRO_BATCH = {"cpu": 4, "gpu": 64}


class Engine:
    """A `TokenEngine`. `matmul` overrides the configured kernels, for instance with interpreted ones."""

    def __init__(self, config: EngineConfig, matmul: Backend | None = None) -> None:
        try:
            self.pipeline, self.info = start(config, matmul)
        except ShardingError as error:
            raise ConfigError(str(error)) from None
        stages, page_size = self.pipeline.stages, self.pipeline.buckets.page_size
        platform = stages[0].programs.mesh.devices.flat[0].platform
        limits = Limits(
            config.max_num_seqs,
            config.max_num_batched_tokens,
            len(stages),
            LEAST_MICRO_BATCH.get(platform, 64),
        )
        allocator = PageAllocator(self.info.memory.kv_cache_tokens // page_size, page_size)
        self._loop = Loop(Scheduler(limits, allocator), self.pipeline)
        # Also when the interpreter exits, which a thread inside XLA would not survive.
        self._stop = weakref.finalize(self, self._loop.stop)

    @property
    def failure(self) -> Exception | None:
        return self._loop.failure

    def submit(self, request: Request, sink: Sink) -> Ticket:
        return self._loop.submit(request, sink)

    def stats(self) -> EngineStats:
        return self._loop.stats()

    def warm_up(self) -> None:
        self.pipeline.warm_up()

    def close(self) -> None:
        self._stop()
        self.pipeline.stages = []

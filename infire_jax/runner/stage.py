"""One pipeline stage on this host: its arrays, its programs, and a thread that waits for its results."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from infire_jax.models import Decoder
from infire_jax.progress import progress
from infire_jax.runner.programs import Name, Programs


class Stage:
    def __init__(self, model: Decoder, programs: Programs, fail: Callable[[Exception], None]) -> None:
        self.programs = programs
        self.weights: list[Array] = jax.tree.leaves(model)
        self.pools = programs.allocate_pools()
        # The CPU may run independent programs in any order, and gloo needs the same one on every host.
        devices = programs.mesh.devices
        self._in_lockstep = (
            devices.flat[0].platform == "cpu" and len(programs.mesh.local_devices) < devices.size
        )
        self._fail, self._idle_since = fail, 0.0
        self._watched: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._blanks: dict[jax.ShapeDtypeStruct, Array] = {}
        self._watcher: threading.Thread | None = None

    def blank(self, block: jax.ShapeDtypeStruct) -> Array:
        """Zeros in place of a layer's block that no token will see. They are inserted into the null page."""
        if block not in self._blanks:
            self._blanks[block] = self.receive(np.zeros(block.shape, block.dtype))
        return self._blanks[block]

    def compiled(self, name: Name, size: int) -> jax.stages.Compiled:
        if not self.programs.is_compiled(name, size):
            with progress(f"compiling {name}", 1, "program") as bar:
                self.programs.compiled(name, size)
                bar.update()
        return self.programs.compiled(name, size)

    def run(self, name: Name, size: int, *arguments: Any) -> Any:
        result = self.compiled(name, size)(*arguments)
        return jax.block_until_ready(result) if self._in_lockstep else result

    def receive(self, array: Any) -> Array:
        """Bring an array from the host, or a replicated one from any mesh, onto each device. Never waits.

        Device by device, since `device_put` onto a mesh that spans hosts makes them all take part.
        """
        sharding = self.programs.replicated
        if isinstance(array, jax.Array) and array.sharding == sharding:
            return array
        devices, sources = self.programs.mesh.local_devices, [array]
        if isinstance(array, jax.Array):
            sources = [shard.data for shard in array.addressable_shards]
        copies = jax.device_put([sources[index % len(sources)] for index in range(len(devices))], devices)
        return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)

    def watch(self, launched: float, given: Any, result: Any, then: Callable[[float, float], object]) -> None:
        """Once `result` is there, call `then` with the time at which work on it began, and its length."""

        def wait() -> None:
            start = max(launched, self._idle_since)
            if given is not None and not given.is_ready():
                given.block_until_ready()
                start = time.perf_counter()
            jax.block_until_ready(result)
            self._idle_since = time.perf_counter()
            then(time.time() - (self._idle_since - start), self._idle_since - start)

        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="infire-stage", daemon=True)
            self._watcher.start()
        self._watched.put(wait)

    def close(self, timeout: float | None) -> None:
        self._watched.put(None)
        if self._watcher:
            self._watcher.join(timeout)

    def _watch(self) -> None:
        for wait in iter(self._watched.get, None):
            try:
                wait()
            except Exception as error:
                self._fail(error)

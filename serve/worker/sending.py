"""A prefill worker's side of one transfer."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from infire_jax.handover.contract import KVBlock, KVLayout, Transfer
from infire_jax.handover.packing import BlockPacker
from infire_jax.rpc import worker_pb2 as pb
from infire_jax.rpc import worker_wire
from serve.rpc.statuses import Context
from serve.worker.traffic import Link, Traffic


async def send(transfer: Transfer, layout: KVLayout, context: Context, link: Link, traffic: Traffic) -> None:
    """Packs a block while the one before is written. A slow reader holds up the write, and so the engine."""
    items, packer = iter(transfer), BlockPacker(layout)

    def pack_next() -> tuple[pb.PrefillResponse | None, int]:
        item = next(items, None)
        if isinstance(item, KVBlock):
            block = packer.pack(item, link.compress)
            return pb.PrefillResponse(block=block), traffic.count(block)
        return pb.PrefillResponse(prefilled=worker_wire.pack_prefilled(item)) if item else None, 0

    # A thread of its own: in a shared pool, prompts that wait for pages could starve those that hold them.
    thread = ThreadPoolExecutor(1, "infire-kv")
    try:
        ahead = thread.submit(pack_next)
        while True:
            response, size = await asyncio.wrap_future(ahead)
            if response is None:
                return
            ahead, began = thread.submit(pack_next), time.perf_counter()
            await context.write(response)
            link.observe(size, time.perf_counter() - began)
    finally:
        transfer.cancel()
        thread.shutdown(wait=False)

"""A program that streams completions from a URL, and prints how many tokens came in how many seconds."""

import asyncio
import json
import sys
import time

import aiohttp


async def call(url: str, streams: int, tokens: int) -> None:
    async def stream(number: int) -> int:
        body = {"prompt": [number], "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            *_, last, _ = (await response.read()).split(b"data: ")
        return json.loads(last)["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        counts = await asyncio.gather(*map(stream, range(streams)))
        print(json.dumps({"tokens": sum(counts), "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    asyncio.run(call(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))

"""Sends many requests over gRPC and HTTP, a fifth of them invalid, cancelled or abandoned.

    python scripts/soak.py --model HuggingFaceTB/SmolLM2-135M-Instruct   # starts a server on loopback
    python scripts/soak.py --server 127.0.0.1:50051 --url http://127.0.0.1:8000

It fails unless every valid request finishes, every invalid one is refused, no page stays in use, nothing is
compiled, and the server's memory is flat after the first quarter. Other flags go to `infire serve`.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import re
import ssl
import sys
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import aiohttp
import grpc
from prometheus_client.parser import text_string_to_metric_families

from harness.servers import launch
from infire_jax.errors import InvalidRequest
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc import inference_pb2_grpc, links
from infire_jax.rpc.credentials import Credentials
from infire_serve.client_flags import add_client_flags, credentials_of

# Too few pages for all that may run, so that there are preemptions too.
SIZES = ("--max-num-seqs=32", "--max-num-batched-tokens=128", "--max-model-len=512", "--kv-cache-tokens=2048")
LONGEST_PROMPT, SHORT_REPLY, LONG_REPLY = 130, 16, 100
SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"seed": 1, "top_k": 20},
    {"top_p": 0.9, "min_p": 0.05, "n": 2},
    {"logprobs": 2, "repetition_penalty": 1.2},
    {"presence_penalty": 1, "logit_bias": {7: 2}},
)
MISTAKES: tuple[dict[str, Any], ...] = (
    {"token_ids": []},
    {"token_ids": [2**30]},
    {"max_tokens": -1},
    {"max_tokens": 2**30},
    {"n": 129},
    {"temperature": -1},
)
IDLE = ("infire_num_requests_running", "infire_num_requests_waiting", "infire_kv_cache_usage_perc")
MEMORY, COMPILATIONS = "process_resident_memory_bytes", "infire_compilations_total"

Pieces = AsyncGenerator[int | None, None]  # None for each delta, and at last the count of new tokens


async def by_grpc(stub: Any, metadata: Any, ids: list[int], sampling: dict[str, Any], stream: bool) -> Pieces:
    request = pb.GenerateRequest(token_ids=ids, sampling=sampling)  # type: ignore[arg-type]
    call = (stub.Stream if stream else stub.Generate)(request, metadata=metadata)
    try:
        while not (response := await (call.read() if stream else call)).HasField("usage"):
            yield None
        yield response.usage.completion_tokens
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise InvalidRequest(error.details() or "") from None
        raise
    finally:
        call.cancel()


async def by_http(http: aiohttp.ClientSession, ids: list[int], sampling: Any, stream: bool) -> Pieces:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    async with http.post("/v1/completions", json={"prompt": ids, **sampling, **streaming}) as response:
        if response.status == 400:
            raise InvalidRequest(await response.text())
        response.raise_for_status()
        if not stream:
            yield (await response.json())["usage"]["completion_tokens"]
        async for line in response.content:
            if line.startswith(b"data: {"):
                yield (json.loads(line[6:]).get("usage") or {}).get("completion_tokens")


class Soak:
    def __init__(self, options: argparse.Namespace, credentials: Credentials, http: aiohttp.ClientSession):
        self._options, self._credentials, self._http = options, credentials, http
        self._numbers = iter(range(options.requests))
        self._abandoned: list[Pieces] = []
        self._memory: list[float] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.faults: list[str] = []

    async def run(self) -> None:
        before, began = await self._metrics(), time.monotonic()
        async with contextlib.AsyncExitStack() as stack:
            stubs = []
            for _ in range(self._options.clients):
                channel = links.async_client_channel(self._options.server, self._credentials)
                stubs.append(inference_pb2_grpc.InferenceStub(await stack.enter_async_context(channel)))
            info = await stubs[0].ModelInfo(pb.ModelInfoRequest(), metadata=self._credentials.metadata)
            self._vocabulary = range(info.vocab_size)
            await asyncio.gather(*map(self._client, stubs))
            seconds, after = time.monotonic() - began, await self._settled()  # the abandoned are still open
            for pieces in self._abandoned:
                await pieces.aclose()
        memory = [size / 2**20 for size in (*self._memory, after[MEMORY])]
        growth = memory[-1] - min(memory[len(memory) // 4 :])  # what start-up gives back must hide no leak
        compiled = after[COMPILATIONS] - before[COMPILATIONS]
        preempted = after["infire_num_preemptions_total"] - before["infire_num_preemptions_total"]
        print(f"{self._options.requests} requests from {self._options.clients} clients in {seconds:.0f} s")
        print(", ".join(f"{count} {kind}" for kind, count in self.counts.most_common()))
        print(f"{preempted:.0f} preemptions, {compiled:.0f} compilations, KV in use {after[IDLE[2]]:g}")
        print(f"memory in MiB: {' '.join(f'{size:.0f}' for size in memory)}")
        print(f"growth from its lowest after the first quarter: {growth:.1f} MiB")
        self.faults += [f"{name} stays at {after[name]:g}" for name in IDLE if after[name]]
        self.faults += ["programs were compiled"] * bool(compiled)
        self.faults += ["memory grew"] * (growth > self._options.growth_mib)

    async def _client(self, stub: Any) -> None:
        for number in self._numbers:
            if number % max(1, self._options.requests // 8) == 0:
                self._memory.append((await self._metrics())[MEMORY])
            kind = "valid" if number % 5 else ("invalid", "cancelled", "abandoned")[number // 5 % 3]
            try:
                async with asyncio.timeout(self._options.timeout):
                    await self._request(stub, kind, random.Random(number))
                self.counts[kind] += 1
            except Exception as error:
                self.faults.append(f"request {number} ({kind}): {error!r}")

    async def _request(self, stub: Any, kind: str, chance: random.Random) -> None:
        prefix = random.Random(chance.randrange(8)).choices(self._vocabulary, k=chance.choice([0, 0, 48]))
        ids = prefix + chance.choices(self._vocabulary, k=chance.randint(1, LONGEST_PROMPT - len(prefix)))
        tokens = chance.randint(1, SHORT_REPLY) if kind == "valid" and chance.random() < 0.9 else LONG_REPLY
        sampling = {"max_tokens": tokens, "ignore_eos": True, **chance.choice(SETTINGS)}
        sampling |= chance.choice(MISTAKES) if kind == "invalid" else {}
        ids, stream = sampling.pop("token_ids", ids), kind == "abandoned" or chance.random() < 0.5
        if chance.random() < 0.5:
            pieces = by_grpc(stub, self._credentials.metadata, ids, sampling, stream)
        else:
            pieces = by_http(self._http, ids, sampling, stream)
        if kind == "abandoned":  # never read again, and not closed either
            await anext(pieces)
            self._abandoned.append(pieces)
            return
        async with contextlib.aclosing(pieces):
            if kind == "cancelled":  # on its way, in the queue, or once it runs
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(anext(pieces), chance.choice([0.002, 0.05, 0.5, 5]))
                return
            try:
                *_, count = [piece async for piece in pieces]
            except InvalidRequest:
                if kind == "invalid":
                    return
                raise
        if kind == "invalid" or count != tokens * sampling.get("n", 1):
            raise ValueError(f"it got {count} tokens for {sampling}")

    async def _settled(self) -> dict[str, float]:
        deadline = time.monotonic() + self._options.timeout
        while any(map((metrics := await self._metrics()).get, IDLE)) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return metrics

    async def _metrics(self) -> dict[str, float]:
        async with self._http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {sample.name: sample.value for family in families for sample in family.samples}


@contextlib.contextmanager
def own_server(flags: list[str]) -> Iterator[tuple[str, str]]:
    """Run a server, and yield its gRPC address and its URL. A traceback in its log is a failure too."""
    with launch("serve", *SIZES, *flags) as server:
        yield server.address(), re.findall(r"listening on \S+ \(gRPC\) and (\S+);", server.log())[0]
        status, text = server.stop(), server.log()
    if status or "Traceback" in text:
        sys.exit(f"the server ended with {status}\n{text[text.find('Traceback') :][:4000]}")


async def soak(options: argparse.Namespace) -> list[str]:
    credentials = credentials_of(options)
    connector = aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cafile=options.tls_ca))
    headers, patient = dict(credentials.metadata), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(
        options.url, connector=connector, headers=headers, timeout=patient
    ) as http:
        await (run := Soak(options, credentials, http)).run()
    return run.faults


def main() -> None:
    formatter = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--server", metavar="HOST:PORT", help="a running server or router that is idle")
    parser.add_argument("--url", help="its HTTP port, such as http://127.0.0.1:8000")
    parser.add_argument("--growth-mib", type=float, default=16, help="what still counts as flat")
    parser.add_argument("--timeout", type=float, default=600, help="the seconds that one request may take")
    add_client_flags(parser)
    options, flags = parser.parse_known_args()
    if (options.server is None) != (options.url is None) or (options.server and flags):
        parser.error("give either --server and --url, or flags for a server of its own")
    with contextlib.ExitStack() as stack:
        if options.server is None:
            options.server, options.url = stack.enter_context(own_server(flags))
        faults = asyncio.run(soak(options))
    if faults:
        sys.exit("\n".join([f"{len(faults)} faults", *faults[:20]]))
    print("no faults")


if __name__ == "__main__":
    main()

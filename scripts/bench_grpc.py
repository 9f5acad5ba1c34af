"""What gRPC costs: the same streams from `infire serve` in another process, and from an `LLM` in this one.

    python scripts/bench_grpc.py HuggingFaceTB/SmolLM2-1.7B-Instruct

The two take turns on the same cores and the same prompts, so the client's work counts against the server.
Throughput is new tokens a second, from the first request to the last token.
"""

import argparse
import functools
import json

from harness.servers import launch
from infire_jax.bench import rounds
from infire_jax.bench.prose import Prose
from infire_jax.bench.streams import stream_all
from infire_jax.bench.subjects import Local, Remote
from infire_jax.bench.workloads import SHORT_PROMPT, Workload, throughput
from infire_serve.engine_flags import flag


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, nargs="+", default=(1, 16))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    # Small enough that free memory limits neither pool, so both run the same programs.
    sizes = {"max_num_seqs": max(arguments.streams), "max_model_len": SHORT_PROMPT + arguments.tokens}
    flags = [f"{flag(name)}={value}" for name, value in sizes.items()]
    with (
        launch("serve", f"--model={arguments.model}", *flags) as server,
        Remote(server.address()) as remote,
        Local(arguments.model, **sizes) as local,
    ):
        local.warm_up()
        prose = Prose(local.encode)
        runners = {
            "grpc": functools.partial(stream_all, remote),
            "in_process": functools.partial(stream_all, local),
        }
        for streams in arguments.streams:
            prompts = Workload(streams, SHORT_PROMPT, arguments.tokens).prompts(prose)
            replies = rounds.alternate("streams", runners, prompts, arguments.tokens, arguments.rounds)
            speeds = {name: list(map(throughput, each)) for name, each in replies.items()}
            report = {
                "streams": streams,
                "tokens_per_second": {name: rounds.spread(each)["median"] for name, each in speeds.items()},
                "ratio": rounds.ratio(*speeds.values()),
                "equal_leading_tokens": rounds.equal_leading_tokens(*replies.values()),
            }
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()

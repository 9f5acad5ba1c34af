"""Check and time the GPU kernels and the engine on synthetic weights of real models' shapes.

It ends within 8 minutes, and needs no network, no installation and nothing built. Each part runs in a
process of its own, so that a kernel that crashes or hangs the card costs only the rest of its part.
"""

import argparse
import importlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # it needs nothing installed or built
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "sharding"))

# Each part's share of the time. What one does not use goes to the next.
SHARES = {"attention": 0.12, "matmuls": 0.28, "experts": 0.18, "engine": 0.42}
NO_GPU = 3  # a part's exit status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--smoke", action="store_true", help="run the same code on the CPU, at a tiny size")
    parser.add_argument(
        "--interpret", action="store_true", help="as --smoke, with the GPU kernels in Pallas's interpreter"
    )
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES), help="default: all")
    parser.add_argument("--seconds", type=int, default=465, help="the time limit (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    parser.add_argument("--child", choices=SHARES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return run_part(arguments.child, arguments.smoke or arguments.interpret, arguments.interpret)

    records: list[dict[str, Any]] = []

    def save() -> None:
        try:
            arguments.json.write_text(json.dumps(records, indent=2) + "\n")
        except OSError as error:
            parser.error(f"cannot write {arguments.json}: {error.strerror}")

    start, parts = time.monotonic(), [part for part in SHARES if part in arguments.parts]
    flags = [flag for flag in ("--smoke", "--interpret") if getattr(arguments, flag[2:])]
    for index, part in enumerate(parts):
        share = sum(map(SHARES.__getitem__, parts[: index + 1])) / sum(map(SHARES.__getitem__, parts))
        for record in supervise(part, flags, start + share * arguments.seconds):
            records.append({"part": part} | record)
            figures = "  ".join(
                f"{key}={value}" for key, value in record.items() if key not in ("check", "ok")
            )
            print(
                f"{'ok  ' if record['ok'] else 'FAIL'}  {record['check']:44}  {figures}".rstrip(), flush=True
            )
            if arguments.json:
                save()
    failed = sum(not record["ok"] for record in records)
    where = " on a CPU, which says nothing of a GPU's speed" if flags else ""
    print(f"{len(records) - failed} passed and {failed} failed in {time.monotonic() - start:.0f} s{where}")
    return int(failed > 0)


def supervise(part: str, flags: list[str], deadline: float) -> Iterator[dict[str, Any]]:
    """The part's results as they come, and a failure if it crashes or runs out of time."""
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        # With empty caches, nothing that was tuned or compiled earlier takes part.
        environment = os.environ | {"TMPDIR": scratch, "XDG_CACHE_HOME": scratch, "HF_HUB_OFFLINE": "1"}
        environment |= {"JAX_PLATFORMS": "cpu"} if flags else {}
        command = [sys.executable, __file__, "--child", part, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as child:
            alarm = threading.Timer(deadline - time.monotonic(), child.kill)
            alarm.start()
            try:
                for line in child.stdout or ():
                    if line.startswith('{"check"') and line.endswith("\n"):
                        yield json.loads(line)
                    else:  # a compiler's or a kernel's own output
                        print(line, end="", file=sys.stderr)
                child.wait()
            finally:
                alarm.cancel()
                child.kill()
    if child.returncode == NO_GPU:
        sys.exit(1)
    if child.returncode:
        error = "ran out of time" if time.monotonic() >= deadline else f"ended with status {child.returncode}"
        yield {"check": f"the rest of {part}", "ok": False, "error": error}


def run_part(part: str, on_cpu: bool, interpret: bool) -> int:
    import jax

    import unweight
    from acceptance.scale import FULL, SMOKE
    from infire_jax.errors import InfireError
    from unweight.hopper import Hopper

    logging.basicConfig(format="%(levelname)s %(message)s")
    device = jax.local_devices()[0]
    try:
        if interpret and jax.__version_info__ < (0, 12):
            raise ValueError(f"the interpreter needs JAX 0.12, and this is JAX {jax.__version__}")
        name = "auto" if on_cpu else "hopper"
        backend = Hopper(interpret=True) if interpret else unweight.backend_for(device, name)
    except ValueError as error:
        print(f"gpu_check: {error}; --smoke runs on any CPU", file=sys.stderr)
        return NO_GPU
    about = {"device": device.device_kind, "jax": jax.__version__, "kernels": backend.name}
    print(json.dumps({"check": f"{part} starts", "ok": True} | about), flush=True)
    run = importlib.import_module(f"acceptance.{part}").run
    try:
        for record in run(backend, device, SMOKE if on_cpu else FULL):
            print(json.dumps(record), flush=True)
    except InfireError as error:
        print(json.dumps({"check": f"the rest of {part}", "ok": False, "error": str(error)}), flush=True)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

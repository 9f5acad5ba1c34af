"""Workers and routers on loopback, in this process or their own, and a cable to put between them."""

import contextlib
import math
import re
import socket
import subprocess
import sys
import threading
import time

import grpc

from infire_jax import Client
from infire_jax.engine.config import EngineConfig
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.llm import load_text_engine
from infire_jax.rpc import worker_pb2, worker_pb2_grpc
from infire_serve.engine_flags import flag
from infire_serve.router.router import Router
from infire_serve.worker.service import WorkerService
from tests.entry_points import is_idle, local_server

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 4096, "kv_cache_tokens": 8192}
TOKEN_BYTES = 2 * 2 * 2 * 32 * 2  # of the tiny model: layers, keys and values, heads, width, bfloat16


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@contextlib.contextmanager
def stub_of(address):
    with grpc.insecure_channel(address) as channel:
        yield worker_pb2_grpc.WorkerStub(channel)


def status_of(worker):
    with stub_of(worker.address) as stub:
        return stub.Status(worker_pb2.StatusRequest())


def fall_idle(*servers):
    """Routers and workers."""
    return eventually(lambda: all(each.is_idle() for each in servers))


class Worker(contextlib.ExitStack):
    """`model` may be another worker, whose engine this one then shares."""

    def __init__(self, model, role=None, kv_compression="auto", sources=None, serving=None, **options):
        super().__init__()
        if isinstance(model, Worker):
            self.text_engine = model.text_engine
        else:
            self.text_engine = load_text_engine(EngineConfig(model, **SIZES | options), role=role)
            self.callback(self.text_engine.close)
        self.service = WorkerService(kv_compression, sources)
        self.server = self.enter_context(local_server(self.service, **serving or {}))
        self.server.serve(self.text_engine)
        self.address, self.url = self.server.address, self.server.url

    def is_idle(self):
        return is_idle(self.text_engine.engine.stats())


class Front(contextlib.ExitStack):
    """A router, and a client of it."""

    def __init__(self, prefill, decode, credentials=None, patience=math.inf, **serving):
        super().__init__()
        pools = ([each.address for each in pool] for pool in (prefill, decode))
        self.router = Router(*pools, credentials, patience)
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(local_server(router=self.router, **serving))
            self.router.warm_up()
            server.serve(TextEngine.around(self.router))
            self.address, self.client = server.address, stack.enter_context(Client(server.address))
            self.url = server.url
            self.push(stack.pop_all())

    @property
    def members(self):
        registry = self.router.registry
        return {each.address: each for each in (*registry.prefill.members, *registry.decode.members)}

    def is_idle(self):
        return is_idle(self.router.stats()) and not any(member.load for member in self.members.values())


class Process(contextlib.ExitStack):
    """The `infire` command, which keeps its port when it is started again."""

    def __init__(self, log, *arguments, **options):
        super().__init__()
        self.log, self.address = log, "127.0.0.1:0"
        self._arguments = [*arguments, *(f"{flag(name)}={value}" for name, value in options.items())]
        self.start()
        self.callback(self.kill)

    def start(self):
        port = f"--grpc-port={self.address.split(':')[1]}"
        command = [
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "infire_serve.cli",
            *self._arguments,
            port,
            "--http-port=0",
        ]
        with self.log.open("w") as log:
            self.child = subprocess.Popen(command, stderr=log)

    def wait_until_ready(self):
        eventually(lambda: "ready: serving" in self.log.read_text() or self.child.poll() is not None, 480)
        assert self.child.poll() is None, self.log.read_text()
        self.address = self.log.read_text().partition("ready: serving")[2].splitlines()[0].split()[-1]
        self.url = re.search(r"and (http\S+);", self.log.read_text())[1]
        return self

    def is_idle(self):
        return is_idle(status_of(self))

    def kill(self):
        self.child.kill()
        self.child.wait()


class Cable(contextlib.ExitStack):
    """Stands in front of a server and passes bytes both ways, with faults in those that come back."""

    def __init__(self, server, bytes_per_second=math.inf):
        super().__init__()
        self.server, self._speed = server, bytes_per_second
        self._fault, self._sockets, self.bytes_forth = None, [], 0
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._released = threading.Event()
        self.release = self._released.set
        self.callback(self.release)
        self.callback(self.cut)
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def after(self, count, action=None, times=1):
        """Once a connection has carried `count` more bytes, call `action`, or else flip a bit there."""
        self._carried, self._fault = {}, (count, action, times)

    def hold(self):
        """As an action: pass nothing more back on that connection until `release`."""
        self._released.wait()

    def cut(self):
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._listener.accept()[:1], daemon=True).start()

    def _join(self, near):
        host, port = self.server.address.split(":")
        with contextlib.suppress(OSError), near, socket.create_connection((host, int(port))) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets += [near, far]
            forth = threading.Thread(target=self._pass, args=(near, far, False), daemon=True)
            forth.start()
            self._pass(far, near, True)
            forth.join()

    def _pass(self, source, target, back):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if back:
                    time.sleep(len(data) / self._speed)
                    data = self._spoil(data, target)
                else:
                    self.bytes_forth += len(data)
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _spoil(self, data, target):
        if not (fault := self._fault):
            return data
        count, action, times = fault
        place = count - self._carried.get(target, 0)
        self._carried[target] = self._carried.get(target, 0) + len(data)
        if place >= len(data):
            return data
        self._carried, self._fault = {}, (count, action, times - 1) if times > 1 else None
        if action is None:
            data[place] ^= 1
            return data
        target.sendall(data[:place])
        action()
        return data[place:]

"""The public interface as one-line facts, all of which must hold in each later release.

record.py runs this on a release, and test_programs.py on today's source.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

from google.protobuf import descriptor_pb2
from prometheus_client.parser import text_string_to_metric_families

import infire_jax
import unweight
from infire_jax.engine.config import EngineConfig
from infire_jax.rpc import inference_pb2
from tests.probes import fetch

SHORT = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
COMPLETION = SHORT | {"prompt": "Hi"}
CHAT = SHORT | {"messages": [{"role": "user", "content": "Hi"}]}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = {
    "models": ("/v1/models", None),
    "completion": ("/v1/completions", COMPLETION | {"logprobs": 1, "return_token_ids": True}),
    "streamed completion": ("/v1/completions", COMPLETION | STREAMED),
    "chat": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 1}),
    "streamed chat": ("/v1/chat/completions", CHAT | STREAMED),
    "empty prompt": ("/v1/completions", {"prompt": ""}),
    "unknown model": ("/v1/completions", COMPLETION | {"model": "no such model"}),
}


def facts(cli: ModuleType, server: Any, model: str, words: Collection[str]) -> set[str]:
    """Of attributes and printed keys, only those among `words` are public."""
    return {
        *_commands(cli),
        *_printed(cli, server, model, words),
        *_python(words),
        *_grpc(),
        *_http(server.url),
        *_metrics(server.url),
    }


def _commands(cli: ModuleType) -> Iterator[str]:
    (commands,) = (action.choices for action in cli.build_parser()._actions if action.choices)
    for name, parser in commands.items():
        yield f"infire {name} requires {sum(action.required for action in parser._actions)} arguments"
        for action in parser._actions:
            for flag in action.option_strings:
                yield f"infire {name} {flag} takes {'no value' if action.nargs == 0 else 'a value'}"
                if action.nargs in ("+", "*"):
                    yield f"infire {name} {flag} takes several values"
                if type(action.default) in (int, float, str) and action.default != argparse.SUPPRESS:
                    yield f"infire {name} {flag} defaults to {action.default}"
                yield from (f"infire {name} {flag} may be {choice}" for choice in action.choices or ())


def _printed(cli: ModuleType, server: Any, model: str, words: Collection[str]) -> Iterator[str]:
    for command in (
        ["generate", "Hi", "--max-tokens", "2", "--temperature", "0", "--server", server.address],
        ["plan", model, "--hardware", "1xH100"],
    ):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert cli.main([*command, "--json"]) == 0
        named = {key: value for key, value in json.loads(printed.getvalue()).items() if key in words}
        yield from _fields(f"infire {command[0]} --json prints ", named)


def _python(words: Collection[str]) -> Iterator[str]:
    for package in (infire_jax, unweight):
        for name in package.__all__:
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            yield path
            if not inspect.isclass(value):
                yield from _parameters(path, value)
            elif issubclass(value, Exception):
                yield from (f"{path} is a kind of {base.__name__}" for base in value.__mro__[1:-2])
            else:
                yield from _members(path, value, words)
    for name in ("LLM", "Client", "SamplingParams", "MeshSpec", "ShardingSpec"):  # those that users construct
        yield from _parameters(f"infire_jax.{name}", getattr(infire_jax, name))
    unset = EngineConfig()
    on_a_cpu = {"max_num_seqs": unset.sequences, "max_num_batched_tokens": unset.batched_tokens}
    for field in dataclasses.fields(EngineConfig):
        yield f"infire_jax.LLM takes {field.name}="
        if type(default := on_a_cpu.get(field.name, field.default)) in (int, str):
            yield f"infire_jax.LLM has the default {field.name}={default!r}"


def _members(path: str, kind: type, words: Collection[str]) -> Iterator[str]:
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in {*fields, *dir(kind)}:
        if name in words or name == "__enter__":
            yield f"{path}.{name}"
            if inspect.isfunction(method := getattr(kind, name, None)):
                yield from _parameters(f"{path}.{name}", method)


def _parameters(path: str, function: Callable[..., Any]) -> Iterator[str]:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{path} requires {sum(each.default is each.empty for each in named)} arguments"
    for place, each in enumerate(named):
        yield f"{path} takes {each.name}="
        if each.kind != each.KEYWORD_ONLY:
            yield f"{path} takes {each.name} at place {place}"
        if type(each.default) in (bool, int, float, str):
            yield f"{path} has the default {each.name}={each.default!r}"


def _grpc() -> Iterator[str]:
    file = descriptor_pb2.FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)
    for service in file.service:
        for method in service.method:
            reply = f"{'stream ' if method.server_streaming else ''}{method.output_type}"
            yield f"rpc {file.package}.{service.name}/{method.name}({method.input_type}) returns {reply}"
    for message in file.message_type:
        for field in message.field:
            kind = f"{field.Label.Name(field.label)} {field.type_name or field.Type.Name(field.type)}"
            yield f"message {message.name} has {kind} {field.name} = {field.number}"
    for enum in file.enum_type:
        yield from (f"enum {enum.name} has {value.name} = {value.number}" for value in enum.value)


def _http(url: str) -> Iterator[str]:
    for name, (route, body) in REQUESTS.items():
        status, text = fetch(url + route, body)
        yield f"http {name} has the status {status}"
        for event in text.split("data: "):
            if event.startswith("{"):
                yield from _fields(f"http {name} has ", json.loads(event))


def _metrics(url: str) -> Iterator[str]:
    for family in text_string_to_metric_families(fetch(f"{url}/metrics")[1]):
        if family.name.startswith("infire_") and not family.name.endswith("_created"):
            labels = {label for sample in family.samples for label in sample.labels}
            yield from (f"{family.type} {family.name} has the label {label}" for label in labels)


def _fields(path: str, value: Any) -> Iterator[str]:
    """The path and the type of each leaf of some JSON. A null may come to hold anything."""
    if isinstance(value, dict) and not path.endswith("top_logprobs[]"):  # whose keys may be tokens
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _fields(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item)
    elif value is not None:
        yield f"{path}: {type(value).__name__}"

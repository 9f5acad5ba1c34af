"""The flags of every command that runs a model, made from the fields of `EngineConfig`."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import Any

from infire_jax.engine.config import EngineConfig


class _OneAdapter(argparse.Action):
    """Refuses a repeated flag. To argparse the last wins, but a user who names two adapters expects both."""

    def __call__(
        self, parser: argparse.ArgumentParser, arguments: argparse.Namespace, value: Any, _: str | None = None
    ) -> None:
        if self.dest in arguments:
            parser.error("--lora is given twice, but an engine has one adapter; start a server for each")
        setattr(arguments, self.dest, value)


def add_engine_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    group = parser.add_argument_group("engine")
    for field in dataclasses.fields(EngineConfig):
        if only is not None and field.name not in only:
            continue
        keywords = dict(field.metadata)
        if field.default is not None:
            keywords["help"] += f" (default: {field.default})"
        if field.name == "lora":
            keywords["action"] = _OneAdapter
        group.add_argument(flag(field.name), default=argparse.SUPPRESS, **keywords)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that the user gave, as keywords of `EngineConfig`."""
    names = (field.name for field in dataclasses.fields(EngineConfig))
    return {name: getattr(arguments, name) for name in names if name in arguments}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")

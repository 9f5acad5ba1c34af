"""Reads the sharding file."""

import dataclasses
import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from infire_sharding.spec import MeshSpec, ShardingError, ShardingSpec


def read_sharding(path: str | os.PathLike[str]) -> ShardingSpec:
    try:
        data = Path(path).read_bytes()
        return parse_sharding(
            data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        )
    except OSError as error:
        raise ShardingError(f"cannot read the sharding file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ShardingError(f"{path} is not text in UTF-8 or UTF-16") from None
    except ShardingError as error:
        raise ShardingError(f"{path}: {error}") from None


def parse_sharding(text: str) -> ShardingSpec:
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ShardingError(f"not valid TOML: {error}") from None
    names = keys_of(ShardingSpec)
    for name, table in tables.items():
        if name not in names or not isinstance(table, dict):
            raise ShardingError(f"{name} is not one of the tables {', '.join(f'[{name}]' for name in names)}")
    rules = tables.pop("rules", {})
    if not tables:
        raise ShardingError("there is no [mesh] table, nor [prefill] and [decode]")
    return ShardingSpec(rules=rules, **{name: parse_mesh(name, table) for name, table in tables.items()})


def parse_mesh(name: str, table: dict[str, Any]) -> MeshSpec:
    try:
        for key in table:
            if key not in keys_of(MeshSpec):
                raise ShardingError(f"the key {key} is unknown; choose from {', '.join(keys_of(MeshSpec))}")
        return MeshSpec(**table)
    except ShardingError as error:
        raise ShardingError(f"in [{name}], {error}") from None


def format_sharding(mesh: MeshSpec, rules: Mapping[str, str]) -> str:
    lines = ["[mesh]", *(f"{key} = {getattr(mesh, key)}" for key in ("pipeline", "tensor", "expert"))]
    if mesh.devices:
        lines.append(f"devices = {list(mesh.devices)}")
    if mesh.stage_layers and mesh.pipeline > 1:
        lines.append(f"stage_layers = {list(mesh.stage_layers)}")
    if rules:
        lines += ["", "[rules]", *(f'{axis} = "{target}"' for axis, target in rules.items())]
    return "\n".join(lines) + "\n"


def keys_of(spec: type) -> Collection[str]:
    return [field.name for field in dataclasses.fields(spec)]

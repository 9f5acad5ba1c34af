"""Reads the sharding file."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from infire_sharding.spec import MeshSpec, ShardingError, ShardingSpec

MOST_BYTES = 1 << 21  # room to list the most devices in two meshes
MOST_KEY_PARTS = 64  # tomllib's time and memory grow with the square of their number
_KEY_DOT = re.compile(r"""[\w"'-][ \t]*\.""")


def read_sharding(path: str | os.PathLike[str]) -> ShardingSpec:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ShardingError(f"it has more than {MOST_BYTES:,} bytes, so it is no sharding file")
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
    tables = parse_toml(text)
    names = keys_of(ShardingSpec)
    for name, table in tables.items():
        if name not in names or not isinstance(table, dict):
            raise ShardingError(f"{name} is not one of the tables {', '.join(f'[{name}]' for name in names)}")
    rules = tables.pop("rules", {})
    if not tables:
        raise ShardingError("there is no [mesh] table, nor [prefill] and [decode]")
    return ShardingSpec(rules=rules, **{name: parse_mesh(name, table) for name, table in tables.items()})


def parse_toml(text: str) -> dict[str, Any]:
    for number, line in enumerate(text.split("\n"), 1):
        if len(_KEY_DOT.findall(line)) >= MOST_KEY_PARTS:
            raise ShardingError(
                f"line {number} has a key of more than {MOST_KEY_PARTS} parts, or as many dots"
            )
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ShardingError(f"not valid TOML: {error}") from None
    except (ValueError, RecursionError):
        raise ShardingError("its TOML is nested too deeply, or has a number that is too long") from None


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

"""What `infire` adds to argparse: errors of one line, and `--version`."""

import argparse
from typing import Any, NoReturn

DISTRIBUTION = "infire-jax"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


class ShowVersion(argparse.Action):
    """Prints the version. argparse's own action would need it looked up for every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib import metadata

        try:
            print(parser.prog, metadata.version(DISTRIBUTION))
        except metadata.PackageNotFoundError:
            parser.exit(1, f"{parser.prog}: error: {DISTRIBUTION} is not installed, so it has no version\n")
        parser.exit()

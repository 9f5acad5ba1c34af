"""What a caller shows to a server, and which servers it believes."""

import dataclasses
import os
import ssl
from pathlib import Path
from typing import Any

from infire_jax.errors import ConfigError

KEY_VARIABLE = "INFIRE_API_KEY"
KEY_HEADER = "authorization"


def check_key(key: Any, name: str = "the API key") -> str:
    """Refuse a malformed key, with a message that does not repeat it."""
    if not (isinstance(key, str) and key and key.isascii() and key.isprintable() and key == key.strip()):
        raise ConfigError(f"{name} must be printable ASCII, not empty, and with no space at either end")
    return key


@dataclasses.dataclass(frozen=True)
class Credentials:
    """A key and TLS settings.

    `tls` is True to trust the public authorities, or a PEM file of those to trust.
    """

    api_key: str | None = dataclasses.field(default=None, repr=False)
    tls: bool | str | os.PathLike[str] = False

    def __post_init__(self) -> None:
        if self.api_key is not None:
            check_key(self.api_key)
        self.authorities()

    @classmethod
    def of_caller(cls, api_key: str | None, tls: bool | str | os.PathLike[str]) -> "Credentials":
        """A caller's credentials, with the environment's key unless one is given."""
        return cls(os.environ.get(KEY_VARIABLE) or None if api_key is None else api_key, tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return ((KEY_HEADER, f"Bearer {self.api_key}"),) if self.api_key else ()

    def authorities(self) -> bytes | None:
        """The trusted certificates, checked here since gRPC would only fail every handshake."""
        if isinstance(self.tls, bool):
            return None
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(self.tls)
            return Path(self.tls).read_bytes()
        except ssl.SSLError:
            raise ConfigError(f"{self.tls} holds no certificate in PEM form") from None
        except (OSError, TypeError) as error:
            reason = getattr(error, "strerror", None) or "tls is True, False or the path of a PEM file"
            raise ConfigError(f"cannot read the certificates in {self.tls}: {reason}") from None

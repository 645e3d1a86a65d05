"""How a server is set up, apart from its model."""

from __future__ import annotations

from dataclasses import dataclass, field

KEY_VARIABLE, KEYS_VARIABLE = "KOGEN_API_KEY", "KOGEN_API_KEYS"


@dataclass(frozen=True)
class ServerSettings:
    """The fields are options of `kogen serve`."""

    name: str | None = None
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_hosts: tuple[str, ...] = ()
    queue: int = 256
    max_request_bytes: int = 2 << 20
    grace_s: float = 10.0

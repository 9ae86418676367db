"""What the operator of a server chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vkq.engine import checks
from vkq.errors import InputError


@dataclass(frozen=True)
class Settings:
    name: str  # the model's name
    api_key: str | None = None
    origins: tuple[str, ...] = ()  # the origins whose pages may call the server
    max_queue: int = 64  # requests beyond those that run
    max_body: int = 2 << 20  # bytes
    drain_seconds: float = 60.0
    client_seconds: float = 60.0  # a client's time to send a body, or to take a piece of an answer
    header_seconds: float = 10.0  # and to send a request's headers
    # These are for requests that give none of their own.
    think: bool | None = None
    penalties: Mapping[str, float | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.penalties(self.penalties)
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise InputError("the API key must be ASCII text with no spaces, and not empty")

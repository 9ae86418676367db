"""OpenAI's and Anthropic's HTTP APIs over an engine. docs/reference/http.md describes them."""

from vkq.server.listening import listen
from vkq.server.server import Server
from vkq.server.settings import Settings

__all__ = ["Server", "Settings", "listen"]

"""Each API's bodies and answers, as thin adapters over `Parameters` and `Choice`."""

from vkq.server.protocols.anthropic import MessagesBody
from vkq.server.protocols.base import Body
from vkq.server.protocols.chat import ChatBody
from vkq.server.protocols.completions import CompletionBody
from vkq.server.protocols.responses import ResponsesBody

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}

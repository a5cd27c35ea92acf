"""Guards the tools that run inside an agent. If no enforcer answers, the tool does not run.

A `Client` reaches the enforcers, a `Conversation` says for whom calls are made, and `tool` or an adapter
(`pawlgate.openai_agents`, `pawlgate.langchain`, `pawlgate.pydantic_ai`) puts each call before the policy.
Fail-over, retries, renewal and waiting for approval are the Rust client's.
"""

from ._client import Client
from ._conversation import Conversation, current
from ._errors import NoConversation, Refused, ToolError, Unauthenticated
from ._guard import Guard, Repeat, current_guard
from ._reservation import Reservation
from ._tool import tool

__all__ = [
    "Client",
    "Conversation",
    "Guard",
    "NoConversation",
    "Refused",
    "Repeat",
    "Reservation",
    "ToolError",
    "Unauthenticated",
    "current",
    "current_guard",
    "tool",
]

"""Pydantic AI under Pawlgate: one call is refused, and one waits for a person. The model is scripted.

pip install 'pawlgate[pydantic-ai]'
pawlgate run policy.yaml &
PAWLGATE_TOKEN=$(pawlgate token --user ann --tenant acme) python with_pydantic_ai.py &
pawlgate approvals list
pawlgate approvals approve ID
"""

import os
import uuid

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import pawlgate
from pawlgate.pydantic_ai import Pawlgate


def delete_account(user: str) -> str:
    """Deletes a customer's account."""
    print("ran: delete_account")
    return f"Deleted the account of {user}."


def refund(order_id: str, amount: float) -> str:
    """Refunds an order."""
    print("ran: refund")
    return f"Refunded {amount} for order {order_id}."


script = [
    ToolCallPart("delete_account", {"user": "bob"}, "call-1"),
    ToolCallPart("refund", {"order_id": "1042", "amount": 250}, "call-2"),
    TextPart("That is all I can do."),
]
model = FunctionModel(lambda messages, info: ModelResponse([script.pop(0)]))
agent = Agent(model, tools=[delete_account, refund], capabilities=[Pawlgate()])

client = pawlgate.Client()
message = "Delete the account of bob, and refund 250 for order 1042."
with client.conversation(os.environ["PAWLGATE_TOKEN"], str(uuid.uuid4()), message=message):
    result = agent.run_sync(message)

for item in result.all_messages():
    for part in item.parts:
        if isinstance(part, ToolReturnPart):
            print("the model saw:", part.content)

"""LangChain under Pawlgate: one call is refused, and one waits for a person. The model is scripted.

pip install 'pawlgate[langchain]'
pawlgate run policy.yaml &
PAWLGATE_TOKEN=$(pawlgate token --user ann --tenant acme) python with_langchain.py &
pawlgate approvals list
pawlgate approvals approve ID
"""

import os
import uuid

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage

import pawlgate
from pawlgate.langchain import Pawlgate


def delete_account(user: str) -> str:
    """Deletes a customer's account."""
    print("ran: delete_account")
    return f"Deleted the account of {user}."


def refund(order_id: str, amount: float) -> str:
    """Refunds an order."""
    print("ran: refund")
    return f"Refunded {amount} for order {order_id}."


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **kwargs):
        return self


script = [
    AIMessage("", tool_calls=[{"name": "delete_account", "args": {"user": "bob"}, "id": "call-1"}]),
    AIMessage("", tool_calls=[{"name": "refund", "args": {"order_id": "1042", "amount": 250}, "id": "call-2"}]),
    AIMessage("That is all I can do."),
]
agent = create_agent(ScriptedModel(messages=iter(script)), [delete_account, refund], middleware=[Pawlgate()])

client = pawlgate.Client()
message = "Delete the account of bob, and refund 250 for order 1042."
with client.conversation(os.environ["PAWLGATE_TOKEN"], str(uuid.uuid4()), message=message):
    result = agent.invoke({"messages": [message]})

for item in result["messages"]:
    if isinstance(item, ToolMessage):
        print("the model saw:", item.content)

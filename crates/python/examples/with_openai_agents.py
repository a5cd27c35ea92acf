"""OpenAI Agents under Pawlgate: one call is refused, and one waits for a person. The model is scripted.

pip install 'pawlgate[openai-agents]'
pawlgate run policy.yaml &
PAWLGATE_TOKEN=$(pawlgate token --user ann --tenant acme) python with_openai_agents.py &
pawlgate approvals list
pawlgate approvals approve ID
"""

import os
import uuid

from agents import Agent, RunConfig, Runner, ToolCallOutputItem, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

import pawlgate
from pawlgate.openai_agents import guard


@function_tool
def delete_account(user: str) -> str:
    """Deletes a customer's account."""
    print("ran: delete_account")
    return f"Deleted the account of {user}."


@function_tool
def refund(order_id: str, amount: float) -> str:
    """Refunds an order."""
    print("ran: refund")
    return f"Refunded {amount} for order {order_id}."


model = ScriptedModel(
    [
        [function_call("delete_account", {"user": "bob"}, call_id="call-1")],
        [function_call("refund", {"order_id": "1042", "amount": 250}, call_id="call-2")],
        [assistant_message("That is all I can do.")],
    ]
)
agent = Agent(name="support", model=model, tools=guard([delete_account, refund]))

client = pawlgate.Client()
message = "Delete the account of bob, and refund 250 for order 1042."
with client.conversation(os.environ["PAWLGATE_TOKEN"], str(uuid.uuid4()), message=message):
    result = Runner.run_sync(agent, message, run_config=RunConfig(tracing_disabled=True))

for item in result.new_items:
    if isinstance(item, ToolCallOutputItem):
        print("the model saw:", item.output)

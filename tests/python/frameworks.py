"""Each framework, with its adapter and a scripted model.

A `play` function takes plain functions as tools, and the calls that the model makes in turn, as a name and arguments.
Their ids are `call-0`, `call-1` and so on. It returns what the model was sent for each.
"""

import asyncio

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import pawlgate.langchain
import pawlgate.openai_agents
import pawlgate.pydantic_ai

NAMES = {"web_get": "web.get", "web_strict": "web.strict"}

agents.set_tracing_disabled(True)


def openai_agent(tools, calls):
    steps = [[function_call(*call, call_id=f"call-{index}")] for index, call in enumerate(calls)]
    tools = [tool if isinstance(tool, agents.FunctionTool) else agents.function_tool(tool) for tool in tools]
    model = ScriptedModel([*steps, [assistant_message("Done.")]])
    return agents.Agent(name="test", model=model, tools=pawlgate.openai_agents.guard(tools, NAMES))


async def play_openai_agents(tools, calls):
    agent = openai_agent(tools, calls)
    await agents.Runner.run(agent, "Go.")
    return [item["output"] for item in agent.model.calls[-1].input if item.get("type") == "function_call_output"]


class _ChatModel(GenericFakeChatModel):
    seen: list

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        self.seen[:] = [message.content for message in messages if isinstance(message, ToolMessage)]
        return super()._generate(messages, *args, **kwargs)


def _langchain_agent(tools, calls):
    steps = [
        AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"call-{index}"}])
        for index, (name, args) in enumerate(calls)
    ]
    for tool in tools:
        tool.__doc__ = tool.__doc__ or "A tool."
    model = _ChatModel(messages=iter([*steps, AIMessage("Done.")]), seen=[])
    return model, create_agent(model, tools, middleware=[pawlgate.langchain.Pawlgate(NAMES)])


async def play_langchain(tools, calls):
    model, agent = _langchain_agent(tools, calls)
    await agent.ainvoke({"messages": ["Go."]})
    return model.seen


async def play_langchain_sync(tools, calls):
    model, agent = _langchain_agent(tools, calls)
    await asyncio.to_thread(agent.invoke, {"messages": ["Go."]})
    return model.seen


async def play_pydantic_ai(tools, calls):
    steps = [*(ToolCallPart(*call, f"call-{index}") for index, call in enumerate(calls)), TextPart("Done.")]
    seen = []

    def answer(messages, _info):
        seen[:] = [part.content for it in messages for part in it.parts if isinstance(part, ToolReturnPart)]
        return ModelResponse([steps.pop(0)])

    agent = pydantic_ai.Agent(FunctionModel(answer), tools=tools, capabilities=[pawlgate.pydantic_ai.Pawlgate(NAMES)])
    await agent.run("Go.")
    return seen

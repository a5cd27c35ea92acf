"""Asks through each API of the official SDKs, whole and streamed, and prints what each saw. Takes a URL, a token and a `mock`."""

import json
import sys

import anthropic
import openai

url, token, mock = sys.argv[1:]
gpt, claude = openai.OpenAI(base_url=f"{url}/v1", api_key=token), anthropic.Anthropic(base_url=url, api_key=token)
hello, extra = [{"role": "user", "content": "Hello"}], {"extra_body": {"mock": json.loads(mock)}}


def chat(stream):
    if stream:
        with gpt.chat.completions.stream(model="gpt", messages=hello, **extra) as events:
            choice = events.get_final_completion().choices[0]
    else:
        choice = gpt.chat.completions.create(model="gpt", messages=hello, **extra).choices[0]
    calls = [[call.function.name, json.loads(call.function.arguments)] for call in choice.message.tool_calls or []]
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    return choice.message.content, calls


def responses(stream):
    if stream:
        with gpt.responses.stream(model="gpt", input="Hello", **extra) as events:
            seen = list(events)
            response = events.get_final_response()
        assert "".join(it.delta for it in seen if it.type == "response.output_text.delta") == response.output_text
        pieces = {it.output_index: it.snapshot for it in seen if it.type == "response.function_call_arguments.delta"}
        assert list(pieces.values()) == [it.arguments for it in response.output if it.type == "function_call"]
    else:
        response = gpt.responses.create(model="gpt", input="Hello", **extra)
    return response.output_text, [[it.name, json.loads(it.arguments)] for it in response.output if it.type != "message"]


def messages(stream):
    if stream:
        with claude.messages.stream(model="claude", max_tokens=500, messages=hello, **extra) as events:
            message = events.get_final_message()
    else:
        message = claude.messages.create(model="claude", max_tokens=500, messages=hello, **extra)
    calls = [[block.name, block.input] for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    return "".join(block.text for block in message.content if block.type == "text"), calls


assert [[model.id for model in client.models.list()] for client in (gpt, claude)] == [["gpt"], ["claude"]]
for ask in (chat, responses, messages):
    for is_stream in (False, True):
        try:
            text, asked = ask(is_stream)
            print(json.dumps({"text": text.replace("\n", ""), "calls": asked}))
        except (openai.APIError, anthropic.APIError) as error:
            print(json.dumps({"error": type(error).__name__}))

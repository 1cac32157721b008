"""Claude. The rules are from Anthropic's client types and its pages on thinking and tool use."""

import hashlib
import json
import re
import struct
import zlib

from aiohttp import web

from llamamem.testing.script import pieces
from tests.providers.stand_ins.base import StandIn, need, new_id, sse


def signature(thinking, *prefix):
    """A thinking block is bound to the system prompt, the tools and all messages before it."""
    return hashlib.sha256(json.dumps([thinking, prefix], sort_keys=True).encode()).hexdigest()


def check_conversation(messages, call_ids, result_ids):
    need(messages[0]["role"] == messages[-1]["role"] == "user", "the user speaks first and last")
    seen, waiting, before = set(), set(), None
    for message in messages:
        need(message["role"] != before, "roles must alternate")
        need(message["content"], "a message must have content")
        need(set(result_ids(message)) == waiting, "each tool use needs its result, next")
        waiting, before = set(call_ids(message)), message["role"]
        need(not waiting & seen and len(waiting) == len(call_ids(message)), "ids must be unique")
        need(all(re.fullmatch(r"[a-zA-Z0-9_-]+", it) for it in waiting), "invalid tool use id")
        seen |= waiting
        for block in message["content"]:
            need(block.get("text", "x").strip(), "text blocks must contain non-whitespace text")


class Anthropic(StandIn):
    cut, filtered, failed = "max_tokens", "refusal", "schema_enforcement_failed"
    schema_key = "output_config"

    @property
    def llm(self):
        return {
            "class": "llama_index.llms.anthropic.Anthropic",
            **{"model": "claude-sonnet-5-6", "base_url": self.root, "api_key": "dummy-key"},
        }

    def check(self, body, request):
        def ids(kind, key):
            return lambda message: [it[key] for it in message["content"] if it["type"] == kind]

        messages = body["messages"]
        need("temperature" not in body or "-4-" in body["model"], "temperature is not supported")
        check_conversation(messages, ids("tool_use", "id"), ids("tool_result", "tool_use_id"))
        for index, message in enumerate(messages):
            for block in message["content"]:
                if block["type"] == "thinking":
                    wanted = self.sign(block["thinking"], body, messages[:index])
                    need(
                        block["signature"] == wanted, "`thinking` is bound to another conversation"
                    )
                need(isinstance(block.get("input", {}), dict), "input must be an object")
                need(block.get("source", {"media_type": 1})["media_type"], "media_type is missing")
        if body.get("thinking", {}).get("type") == "enabled":
            asked = max(
                i
                for i, it in enumerate(messages)
                if it["role"] == "user" and it["content"][-1]["type"] != "tool_result"
            )
            for step in messages[asked + 1 : asked + 2]:
                need(step["content"][0]["type"] == "thinking", "Expected `thinking`")

    def sign(self, thinking, body, messages):
        return signature(thinking, body.get("system"), body.get("tools"), messages)

    def whole(self, reply, body):
        content = []
        if reply.thinking is not None:
            signed = self.sign(reply.thinking, body, body["messages"])
            content.append({"type": "thinking", "thinking": reply.thinking, "signature": signed})
        content += [{"type": "text", "text": reply.text}] if reply.text else []
        for name, arguments in reply.calls:
            content.append(
                {"type": "tool_use", "id": new_id("t_"), "name": name, "input": arguments}
            )
        return {
            **{"id": "m", "type": "message", "role": "assistant", "content": content},
            "stop_reason": reply.end or ("tool_use" if reply.calls else "end_turn"),
            "usage": {"input_tokens": 70, "cache_read_input_tokens": 30, "output_tokens": 7},
        }

    def stream(self, reply, body):
        message = self.whole(reply, body)
        start = message | {"content": [], "stop_reason": None}
        events = [{"type": "message_start", "message": start}]
        for index, block in enumerate(message["content"]):
            empty, deltas = self.in_pieces(block)
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            events += [
                {"type": "content_block_delta", "index": index, "delta": it} for it in deltas
            ]
            events.append({"type": "content_block_stop", "index": index})
        if not reply.stops:
            delta = {"stop_reason": message["stop_reason"]}
            events.append({"type": "message_delta", "delta": delta, "usage": message["usage"]})
            events.append({"type": "message_stop"})
        return sse(events, named=True)

    def in_pieces(self, block):
        if block["type"] == "text":
            deltas = [{"type": "text_delta", "text": it} for it in pieces(block["text"])]
            return block | {"text": ""}, deltas
        if block["type"] == "tool_use":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            return block | {"input": {}}, [delta]
        deltas = [{"type": "thinking_delta", "thinking": it} for it in pieces(block["thinking"])]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return block | {"thinking": "", "signature": ""}, deltas


class Bedrock(StandIn):
    cut, filtered, failed = "max_tokens", "guardrail_intervened", "malformed_model_output"
    usage = {"inputTokens": 70, "cacheReadInputTokens": 30, "outputTokens": 7, "totalTokens": 107}  # noqa: RUF012

    @property
    def llm(self):
        keys = {"aws_access_key_id": "dummy-id", "aws_secret_access_key": "dummy-key"}
        return {
            "class": "llama_index.llms.bedrock_converse.BedrockConverse",
            **{"model": "us.anthropic.claude-sonnet-5-5", "base_url": self.root},
            "options": {"region_name": "us-east-1", **keys},
        }

    def check(self, body, request):
        def ids(kind):
            return lambda message: [
                it[kind]["toolUseId"] for it in message["content"] if kind in it
            ]

        messages = body["messages"]
        check_conversation(messages, ids("toolUse"), ids("toolResult"))
        for index, message in enumerate(messages):
            for block in message["content"]:
                need("toolUse" not in block or "toolConfig" in body, "toolConfig must be defined")
                name = block.get("document", {"name": "x"})["name"]
                need(re.fullmatch(r"[\w ()\[\]-]+", name), "invalid document name")
                if thought := block.get("reasoningContent", {}).get("reasoningText"):
                    wanted = self.sign(thought["text"], body, messages[:index])
                    need(thought.get("signature") == wanted, "`thinking` is bound elsewhere")

    def sign(self, thinking, body, messages):
        return signature(thinking, body.get("system"), body.get("toolConfig"), messages)

    def whole(self, reply, body):
        content = []
        if reply.thinking is not None:
            signed = self.sign(reply.thinking, body, body["messages"])
            thought = {"text": reply.thinking, "signature": signed}
            content.append({"reasoningContent": {"reasoningText": thought}})
        content += [{"text": reply.text}] if reply.text else []
        for name, arguments in reply.calls:
            content.append({"toolUse": {"toolUseId": new_id(), "name": name, "input": arguments}})
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": reply.end or ("tool_use" if reply.calls else "end_turn"),
            "usage": self.usage,
        }

    def stream(self, reply, body):
        whole = self.whole(reply, body)
        events = [("messageStart", {"role": "assistant"})]
        for index, block in enumerate(whole["output"]["message"]["content"]):
            at = {"contentBlockIndex": index}
            if call := block.get("toolUse"):
                start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
                events.append(("contentBlockStart", at | {"start": start}))
                deltas = [{"toolUse": {"input": json.dumps(call["input"])}}]
            elif "text" in block:
                deltas = [{"text": text} for text in pieces(block["text"])]
            else:
                thought = block["reasoningContent"]["reasoningText"]
                deltas = [{"reasoningContent": {key: thought[key]}} for key in thought]
            events += [("contentBlockDelta", at | {"delta": delta}) for delta in deltas]
            events.append(("contentBlockStop", at))
        if not reply.stops:
            events.append(("messageStop", {"stopReason": whole["stopReason"]}))
            spent = body["inferenceConfig"]["maxTokens"] if reply.end == self.cut else 7
            events.append(("metadata", {"usage": self.usage | {"outputTokens": spent}}))
        return web.Response(body=b"".join(frame(*event) for event in events))

    def error(self, status, message):
        kind = {"x-amzn-ErrorType": "ValidationException" if status == 400 else "InternalFailure"}
        return web.json_response({"message": message}, status=status, headers=kind)


def frame(kind, event):
    """One message of AWS's binary event stream."""
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in ((b":event-type", kind.encode()), (b":message-type", b"event"))
    )
    payload = json.dumps(event).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))

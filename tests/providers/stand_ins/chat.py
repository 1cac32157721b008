"""Chat Completions. The rules are from OpenAI's client types, and from the errors that each
provider documents or is reported to give."""

import json
import re
import secrets

from llamamem.testing.script import pieces
from tests.providers.stand_ins.base import StandIn, need, new_id, sse

USAGE = {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107}


def check_strict(schema):
    """OpenAI's strict mode: every object is closed, and all of its fields are required."""
    if isinstance(schema, dict):
        if schema.get("type") == "object":
            need(schema.get("additionalProperties") is False, "schema: additionalProperties")
            need(set(schema.get("required", ())) == set(schema["properties"]), "schema: required")
        for child in schema.values():
            check_strict(child)


class OpenAIChat(StandIn):
    cut, filtered = "length", "content_filter"
    schema_key = "response_format"
    message_keys = frozenset({"role", "content", "name", "tool_calls", "tool_call_id"})
    call_keys = frozenset({"id", "type", "function"})
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 30}}

    @property
    def llm(self):
        return {"base_url": self.url, "api_key": "dummy-key"}

    def check(self, body, request):
        self.check_parameters(body)
        need("stream_options" not in body or body.get("stream"), "stream_options needs stream")
        need(body.get("tools") != [], "tools: empty array")
        need(body.get("tools") or "tool_choice" not in body, "tool_choice needs tools")
        if (wanted := body.get("response_format")) and wanted["json_schema"].get("strict"):
            check_strict(wanted["json_schema"]["schema"])
        waiting = []
        for message in body["messages"]:
            need(message.keys() <= self.message_keys, f"unknown field in {sorted(message)}")
            if message["role"] == "tool":
                need(message["tool_call_id"] in waiting, "a tool message must answer a call")
                waiting.remove(message["tool_call_id"])
                continue
            need(not waiting, "each tool call must be followed by its result")
            calls = message.get("tool_calls", [])
            need(calls or message["content"] is not None, "content is null")
            waiting = [call["id"] for call in calls]
            need(len(set(waiting)) == len(waiting), "duplicate tool call id")
            for call in calls:
                need(call.keys() <= self.call_keys, f"unknown field in {sorted(call)}")
                need(0 < len(call["id"]) <= 40, "tool call id is too long")
                need(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", call["function"]["name"]), "bad name")
                need(isinstance(call["function"]["arguments"], str), "arguments is a string")
            for part in message["content"] if isinstance(message["content"], list) else ():
                need(part["type"] != "image_url" or self.reads_images, "no image input")
                need(part["type"] != "file" or self.reads_pdfs, "no file input")
                if part["type"] == "file":
                    data = part["file"]["file_data"]
                    need(re.match(r"data:application/pdf;base64,.", data), "invalid file data")
        need(not waiting, "each tool call must be followed by its result")

    def check_parameters(self, body):
        need(
            "max_tokens" not in body,
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        )
        if body["model"].endswith("-sol"):
            need(body.get("temperature", 1) == 1, "Unsupported value: 'temperature'")
        if body.get("tools") and re.match(r"gpt-(6|5\.6)", body["model"]):
            need(
                body.get("reasoning_effort") == "none",
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
            )

    def message(self, reply):
        calls = [
            {"id": new_id("call_"), "type": "function"}
            | {"function": {"name": name, "arguments": json.dumps(arguments)}}
            for name, arguments in reply.calls
        ]
        return {"role": "assistant", "content": reply.text or None, "tool_calls": calls or None}

    def whole(self, reply, body):
        choice = {"index": 0, "message": self.message(reply), "finish_reason": self.end(reply)}
        return {"id": "1", "object": "chat.completion", "choices": [choice], "usage": self.usage}

    def stream(self, reply, body):
        message = self.message(reply)
        deltas = [{"reasoning_content": it} for it in pieces(message.get("reasoning_content", ""))]
        deltas += [{"content": text} for text in pieces(reply.text)]
        deltas += self.call_deltas(message["tool_calls"] or [])
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        if not reply.stops:
            chunks.append(
                {"choices": [{"index": 0, "delta": {}, "finish_reason": self.end(reply)}]}
            )
            if body.get("stream_options", {}).get("include_usage"):
                chunks.append({"choices": [], "usage": self.usage})
        return sse(chunks)

    def call_deltas(self, calls):
        for index, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            yield {"tool_calls": [call | {"index": index, "function": {"name": name}}]}
            for piece in (arguments[:4], arguments[4:]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}

    def end(self, reply):
        return reply.end or ("tool_calls" if reply.calls else "stop")


class Azure(OpenAIChat):
    @property
    def llm(self):
        return {
            "class": "llama_index.llms.azure_openai.AzureOpenAI",
            **{"model": "gpt-6-luna", "base_url": self.root, "api_key": "dummy-key"},
            "options": {"engine": "ours", "api_version": "2024-10-21"},
        }

    def check(self, body, request):
        need(request.path == "/openai/deployments/ours/chat/completions", "deployment not found")
        need(request.query.get("api-version"), "api-version is missing")
        need(request.headers.get("api-key") == "dummy-key", "api-key is missing")
        super().check(body | {"model": "gpt-6-luna"}, request)

    def stream(self, reply, body):
        response = super().stream(reply, body)
        response.text = 'data: {"choices": [], "prompt_filter_results": []}\n\n' + response.text
        return response


class _OtherServer(OpenAIChat):
    reads_pdfs = False

    def check_parameters(self, body):
        need("max_completion_tokens" not in body, "unknown field max_completion_tokens")


class DeepSeek(_OtherServer):
    failed, reads_images, schema_key = "insufficient_system_resource", False, None
    message_keys = OpenAIChat.message_keys | {"reasoning_content"}
    usage = USAGE | {"prompt_cache_hit_tokens": 30}

    def __init__(self):
        self.reasoning = {}
        super().__init__()

    @property
    def llm(self):
        return super().llm | {"model": "deepseek-v4-flash"}

    def check(self, body, request):
        need("response_format" not in body, "This response_format type is unavailable now")
        super().check(body, request)
        for message in body["messages"]:
            for call in message.get("tool_calls", ()):
                sent = message.get("reasoning_content")
                is_back = sent is not None and sent == self.reasoning.get(call["id"], sent)
                need(is_back, "The `reasoning_content` must be passed back to the API.")

    def message(self, reply):
        message = super().message(reply) | {"reasoning_content": reply.thinking or ""}
        self.reasoning |= {call["id"]: reply.thinking or "" for call in message["tool_calls"] or ()}
        return message


class GeminiChat(_OtherServer):
    """Gemini's OpenAI-compatible endpoint. It streams each call whole, with no index."""

    call_keys = OpenAIChat.call_keys | {"extra_content"}

    signatures = {}  # noqa: RUF012  Every server of one provider knows them.

    @property
    def llm(self):
        return super().llm | {"model": "gemini-3.7-flash"}

    def check(self, body, request):
        super().check(body, request)
        question = max(i for i, it in enumerate(body["messages"]) if it["role"] == "user")
        for message in body["messages"][question:]:
            for call in message.get("tool_calls", [])[:1]:
                sent = call.get("extra_content", {}).get("google", {}).get("thought_signature")
                wanted = self.signatures.get(call["id"], "skip_thought_signature_validator")
                need(sent == wanted, "Function call is missing a thought_signature")

    def message(self, reply):
        message = super().message(reply)
        for call in (message["tool_calls"] or [])[:1]:
            signature = self.signatures[call["id"]] = new_id()
            call["extra_content"] = {"google": {"thought_signature": signature}}
        return message

    def call_deltas(self, calls):
        return [{"tool_calls": [call]} for call in calls]


class MistralTemplate(_OtherServer):
    """A server whose template demands alternating roles. It streams all calls in one chunk."""

    cut, filtered, failed = "model_length", None, "error"

    @property
    def llm(self):
        return super().llm | {"model": "mistral-small"}

    def check(self, body, request):
        super().check(body, request)
        messages = body["messages"][body["messages"][0]["role"] == "system" :]
        spoken = [it for it in messages if it["role"] != "tool" and not it.get("tool_calls")]
        for index, message in enumerate(spoken):
            need(message["role"] == ("user", "assistant")[index % 2], "roles must alternate")
            need(message["content"], "a message must have content")
        need(messages[0]["role"] == "user", "the user must speak first")
        need(messages[-1]["role"] in ("user", "tool"), "the last role must be user or tool")
        for message in messages:
            for call in message.get("tool_calls", ()):
                need(re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]), "ids are 9 letters and digits")

    def message(self, reply):
        message = super().message(reply)
        for call in message["tool_calls"] or ():
            call["id"] = secrets.token_hex(5)[:9]
        return message

    def call_deltas(self, calls):
        return [{"tool_calls": [call | {"index": i} for i, call in enumerate(calls)]}]

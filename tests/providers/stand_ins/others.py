"""OpenAI's Responses API, Gemini and Ollama. The rules are from their clients' types, and from
Google's page on thought signatures."""

import base64
import json
import re
import secrets

from aiohttp import web

from llamamem.testing.script import pieces
from tests.providers.stand_ins.base import StandIn, need, new_id, sse
from tests.providers.stand_ins.chat import check_strict


class Responses(StandIn):
    cut, filtered, failed = "max_output_tokens", "content_filter", "failed"
    schema_key = "text"

    @property
    def llm(self):
        return {
            "class": "llama_index.llms.openai.OpenAIResponses",
            **{"model": "gpt-6-luna", "base_url": self.url, "api_key": "dummy-key"},
        }

    def check(self, body, request):
        need(not body.get("previous_response_id"), "another conversation's response")
        check_strict(body.get("text", {}).get("format", {}).get("schema"))
        items = [] if isinstance(body["input"], str) else body["input"]
        calls = [it["call_id"] for it in items if it.get("type") == "function_call"]
        outputs = [it["call_id"] for it in items if it.get("type") == "function_call_output"]
        need(sorted(calls) == sorted(set(outputs)), "each function call needs one output")
        for item in items:
            need(item.get("type") != "reasoning", "a reasoning item needs its following item")
            need(isinstance(item.get("arguments", ""), str), "arguments is a string")
            for part in item["content"] if isinstance(item.get("content"), list) else ():
                prefix = "output_" if item["role"] == "assistant" else "input_"
                need(part["type"].startswith(prefix), f"invalid value {part['type']}")
                data = part.get("file_data", "data:application/pdf;base64,x")
                need(re.match(r"data:application/pdf;base64,.", data), "invalid file data")

    def whole(self, reply, body):
        output = []
        if reply.thinking is not None:
            summary = [{"type": "summary_text", "text": reply.thinking}]
            output.append({"type": "reasoning", "id": new_id("rs_"), "summary": summary})
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            output.append({"type": "message", "id": "m", "role": "assistant", "content": content})
        for name, arguments in reply.calls:
            call = {"call_id": new_id("call_"), "name": name, "arguments": json.dumps(arguments)}
            output.append({"type": "function_call", **call})
        usage = {"input_tokens": 100, "output_tokens": 7, "total_tokens": 107}
        usage["input_tokens_details"] = {"cached_tokens": 30}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        response = {"id": new_id("resp_"), "object": "response", "output": output, "usage": usage}
        if reply.end == "failed":
            return response | {"status": "failed", "error": {"message": "The model failed."}}
        if reply.end:
            return response | {"status": "incomplete", "incomplete_details": {"reason": reply.end}}
        return response | {"status": "completed"}

    def stream(self, reply, body):
        response = self.whole(reply, body)
        started = {"id": response["id"], "status": "in_progress", "output": []}
        events = [{"type": "response.created", "response": started}]
        events += [{"type": "response.output_text.delta", "delta": it} for it in pieces(reply.text)]
        if not reply.stops:
            events.append({"type": f"response.{response['status']}", "response": response})
        return sse(events, named=True)


class Gemini(StandIn):
    cut, filtered, failed = "MAX_TOKENS", "SAFETY", "MALFORMED_FUNCTION_CALL"
    schema_key = "responseJsonSchema"

    signatures = {}  # noqa: RUF012  Every server of one provider knows them.

    @property
    def llm(self):
        return {
            "class": "llama_index.llms.google_genai.GoogleGenAI",
            **{"model": "gemini-3.7-flash", "base_url": self.root, "api_key": "dummy-key"},
        }

    def describe(self, request):
        if request.method == "GET":
            return {"name": "gemini", "inputTokenLimit": 10**6, "outputTokenLimit": 65536}
        return None

    def check(self, body, request):
        contents, waiting = body["contents"], []
        need(
            contents[0]["role"] == contents[-1]["role"] == "user", "the user speaks first and last"
        )
        asked = max(
            i
            for i, it in enumerate(contents)
            if it["role"] == "user" and "functionResponse" not in it["parts"][0]
        )
        for index, content in enumerate(contents):
            parts = content["parts"]
            need(parts and all(part.get("text", "x") for part in parts), "parts must not be empty")
            answers = [it["functionResponse"]["name"] for it in parts if "functionResponse" in it]
            need(answers == waiting, "function responses must match the calls before them")
            calls = [part for part in parts if "functionCall" in part]
            waiting = [call["functionCall"]["name"] for call in calls]
            if calls:
                need(contents[index - 1]["role"] == "user", "a call must follow a user turn")
            if calls and index > asked:
                call_id = calls[0]["functionCall"].get("id")
                wanted = self.signatures.get(call_id, "skip_thought_signature_validator")
                need(calls[0].get("thoughtSignature") == wanted, "missing a thought_signature")

    def parts(self, reply):
        parts = [{"text": reply.thinking, "thought": True}] if reply.thinking else []
        parts += [{"text": text} for text in pieces(reply.text)]
        calls = [{"functionCall": {"id": new_id(), "name": n, "args": a}} for n, a in reply.calls]
        signature = base64.urlsafe_b64encode(b"\xff" + secrets.token_bytes(20)).decode()
        for part in calls[:1] or parts[-1:]:
            part["thoughtSignature"] = signature
            self.signatures[part.get("functionCall", {}).get("id", "text")] = signature
        return parts + calls

    def chunk(self, parts, end=None):
        usage = {"promptTokenCount": 100, "cachedContentTokenCount": 30}
        usage |= {"candidatesTokenCount": 5, "thoughtsTokenCount": 2}
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": end}
        return {"candidates": [candidate], "usageMetadata": usage}

    def whole(self, reply, body):
        return self.chunk(self.parts(reply), reply.end or "STOP")

    def stream(self, reply, body):
        chunks = [self.chunk([part]) for part in self.parts(reply)]
        ending = [] if reply.stops else [self.chunk([{"text": ""}], reply.end or "STOP")]
        return sse(chunks + ending)


class Ollama(StandIn):
    cut, reads_pdfs, schema_key = "length", False, "format"

    @property
    def llm(self):
        return {"class": "llama_index.llms.ollama.Ollama", "model": "qwen3", "base_url": self.root}

    def describe(self, request):
        if request.path == "/api/show":
            return {"model_info": {"qwen3.context_length": 32768}}
        return None

    def check(self, body, request):
        for message in body["messages"]:
            for call in message.get("tool_calls", ()):
                need(isinstance(call["function"]["arguments"], dict), "arguments is an object")

    def whole(self, reply, body):
        calls = [{"function": {"name": name, "arguments": it}} for name, it in reply.calls]
        message = {"content": reply.text, "thinking": reply.thinking, "tool_calls": calls}
        return {
            "message": {"role": "assistant", **message},
            **{"done": True, "done_reason": reply.end or "stop"},
            **{"prompt_eval_count": 100, "eval_count": 7},
        }

    def stream(self, reply, body):
        last = self.whole(reply, body)
        last["message"]["content"] = ""
        texts = [{"role": "assistant", "content": text} for text in pieces(reply.text)]
        chunks = [{"message": it, "done": False} for it in texts] + ([] if reply.stops else [last])
        return web.Response(text="".join(f"{json.dumps(chunk)}\n" for chunk in chunks))

    def error(self, status, message):
        return web.json_response({"error": message}, status=status)

"""A scripted OpenAI-compatible server on loopback, for testing whole processes."""

import json
from collections.abc import Iterator
from typing import Any, Self

from aiohttp import web

from llamamem.runtime.loops import LastingLoop
from llamamem.testing.script import (
    DEFAULT_BACKGROUND_REPLY,
    DEFAULT_REPLY,
    Call,
    PlayedLine,
    Script,
    Scripted,
    pieces,
)

Json = dict[str, Any]

_SERVERS = LastingLoop("scripted servers")


class HttpError(Exception):
    """A scripted reply that is an error status. `retry_after` is that header's seconds."""

    def __init__(
        self,
        status_code: int,
        message: str = "a scripted failure",
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.headers = {} if retry_after is None else {"retry-after": str(retry_after)}


class LoopbackServer:
    """An HTTP server on a free port. It holds thousands of requests without a thread for each."""

    def __init__(self) -> None:
        self._runner = _SERVERS.wait_for(self._start())
        self.server_port: int = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    async def respond(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer one request. It is cancelled if the client leaves."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop serving, and drop open connections."""
        _SERVERS.wait_for(self._runner.cleanup())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _start(self) -> web.ServerRunner:
        server = web.Server(self.respond, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return runner


class ScriptedServer(LoopbackServer):
    """Takes the same replies as `ScriptedLLM`. Its prompts are the requests' JSON bodies."""

    def __init__(
        self,
        *replies: Scripted,
        default: Scripted = DEFAULT_REPLY,
        background: Scripted = DEFAULT_BACKGROUND_REPLY,
    ) -> None:
        self.script = Script(replies, default, background)
        self.prompts: list[Json] = self.script.prompts
        self.background_prompts: list[Json] = self.script.background_prompts
        super().__init__()

    def say(self, *replies: Scripted) -> None:
        """Add replies to the end of the script."""
        self.script.replies.extend(replies)

    async def respond(self, request: web.BaseRequest) -> web.StreamResponse:
        """Play the script's next line as a Chat Completions response."""
        asked = json.loads(await request.content.read())
        first = asked["messages"][0]
        try:
            line = await self.script.aanswer(asked, first["role"], str(first["content"]))
        except HttpError as error:
            problem = {"error": {"message": str(error)}}
            return web.json_response(problem, status=error.status_code, headers=error.headers)
        if asked.get("stream"):
            events = _events(line, asked.get("stream_options", {}).get("include_usage", False))
            kind, body = "text/event-stream", "".join(f"data: {event}\n\n" for event in events)
        else:
            kind, body = "application/json", _whole(line)
        if not line.breaks:
            return web.Response(text=body, content_type=kind)
        response = web.StreamResponse(headers={"Content-Type": kind})
        response.content_length = len(body) + 1  # The client waits for a byte that never comes.
        response.force_close()
        await response.prepare(request)
        await response.write(body.encode())
        return response


def _whole(line: PlayedLine) -> str:
    message: Json = {"role": "assistant", "content": line.text}
    if line.calls:
        message |= {"content": None, "tool_calls": [_call(call) for call in line.calls]}
    choice = {"message": message, "finish_reason": _reason(line)}
    return _completion("chat.completion", [choice], line.usage)


def _events(line: PlayedLine, with_usage: bool) -> Iterator[str]:
    kind = "chat.completion.chunk"
    deltas: list[Json] = [{"role": "assistant", "content": text} for text in pieces(line.text)]
    deltas += [{"tool_calls": [{"index": i, **_call(call)}]} for i, call in enumerate(line.calls)]
    for delta in deltas:
        yield _completion(kind, [{"delta": delta, "finish_reason": None}])
    if not line.breaks:
        yield _completion(kind, [{"delta": {}, "finish_reason": _reason(line)}])
        if with_usage and line.usage:
            yield _completion(kind, [], line.usage)
        yield "[DONE]"


def _reason(line: PlayedLine) -> str:
    return "tool_calls" if line.calls else "stop"


def _completion(kind: str, choices: list[Json], usage: Json | None = None) -> str:
    choices = [{"index": 0, **choice} for choice in choices]
    head = {"id": "1", "object": kind, "created": 0, "model": ""}
    return json.dumps({**head, "choices": choices, "usage": usage})


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}

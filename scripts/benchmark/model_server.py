"""An OpenAI-compatible model on loopback that costs next to no CPU.

The test kit's server would do, but it keeps every prompt.
"""

import asyncio
import json
import re
import sys
from collections import Counter
from contextlib import closing, suppress
from typing import Any

from scripts.benchmark.chatter import Chatter

Json = dict[str, Any]

# Questions that end so are answered with a call to the first tool, with JSON, or at length.
USE_TOOL = "Please look it up."
USE_JSON = "Please fill in the form."
GO_ON = "Please tell me more."
LONG_REPLY_WORDS = 100
# A reply repeats its question's tag. A prompt with two owners' tags is counted as crossed.
_TAG = re.compile(r"\[owner (\d+) line \d+\]")


def tag(owner: int, line: int) -> str:
    return f"[owner {owner} line {line}]"


class Model:
    """Waits `delay` seconds before it answers, and `word_delay` between the words of a stream."""

    def __init__(self, delay: float = 0, word_delay: float = 0) -> None:
        self._delay, self._word_delay, self._chatter = delay, word_delay, Chatter(seed=1)
        self._counts = Counter(requests=0, crossed=0)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError)
        with closing(writer), suppress(*ends):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if length := re.search(rb"(?i)content-length: (\d+)", head):
                    kind, parts = self._answer((await reader.readexactly(int(length[1]))).decode())
                    await asyncio.sleep(self._delay)
                else:
                    kind, parts = "application/json", [json.dumps(self._counts)]
                headers = f"Content-Type: {kind}\r\nContent-Length: {sum(map(len, parts))}"
                parts[0] = f"HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{parts[0]}"
                for part in parts if self._word_delay else ["".join(parts)]:
                    writer.write(part.encode())
                    await asyncio.sleep(self._word_delay)

    def _answer(self, body: str) -> tuple[str, list[str]]:
        self._counts.update(requests=1, crossed=int(len(set(_TAG.findall(body))) > 1))
        request = json.loads(body)
        message = {"role": "assistant", **self._message(request)}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        if not request.get("stream"):
            return "application/json", [_completion("chat.completion", reason, message=message)]
        words = re.findall(r"\s*\S+", message["content"] or "") or [None]
        chunk = "chat.completion.chunk"
        events = [_completion(chunk, None, delta={**message, "content": word}) for word in words]
        events += [_completion(chunk, reason, delta={}), "[DONE]"]
        return "text/event-stream", [f"data: {event}\n\n" for event in events]

    def _message(self, request: Json) -> Json:
        first, last = (str(request["messages"][index]["content"]) for index in (0, -1))
        if "Reply with JSON only" in first:
            summary = self._chatter.summary()
            return {"content": json.dumps({"facts": [], "summary": summary, "overall": summary})}
        if last.endswith(USE_TOOL):
            name = request["tools"][0]["function"]["name"]
            function = {"name": name, "arguments": '{"claim_id": "CLM-48213"}'}
            call = {"id": f"call_{self._counts['requests']}", "type": "function", "index": 0}
            return {"content": None, "tool_calls": [{**call, "function": function}]}
        if last.endswith(USE_JSON):
            return {"content": json.dumps({"advice": self._chatter.response(), "amount": 120})}
        if last.endswith(GO_ON):
            words = " ".join(self._chatter.response() for _ in range(10)).split()
            return {"content": " ".join(words[:LONG_REPLY_WORDS])}
        tags = [found[0] for found in _TAG.finditer(last)]
        return {"content": " ".join([self._chatter.response(), *tags[-1:]])}


def _completion(kind: str, reason: str | None, **content: Json) -> str:
    choices = [{"index": 0, "finish_reason": reason, **content}]
    head = {"id": "1", "object": kind, "created": 0, "model": ""}
    # A real server gives its counts at the end. These are made up.
    usage = {"prompt_tokens": 3000, "completion_tokens": 30, "total_tokens": 3030}
    return json.dumps({**head, "choices": choices, "usage": usage if reason else None})


async def main(*delays: float) -> None:
    server = await asyncio.start_server(Model(*delays).serve, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*map(float, sys.argv[1:])))

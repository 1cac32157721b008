import json
import secrets
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from llamamem.testing.server import LoopbackServer


@dataclass
class Reply:
    """`calls` are (name, arguments) pairs. `end` is the provider's own word for why it ended."""

    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str | None = None
    end: str | None = None
    # The stream stops after its text, with no error and no reason.
    stops: bool = False


class Refused(Exception):
    pass


def need(condition, rule):
    if not condition:
        raise Refused(rule)


def new_id(prefix=""):
    return prefix + secrets.token_hex(12)


def sse(events, named=False):
    lines = [
        (f"event: {event['type']}\n" if named else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    ]
    return web.Response(text="".join(lines), content_type="text/event-stream")


class StandIn(LoopbackServer):
    """A reply is a `Reply`, a string, or a status. Each costs 100 (30 cached) + 7 tokens."""

    # The provider's words for a reply that ran out of room, that was filtered, and that failed.
    cut = filtered = failed = None
    reads_images = reads_pdfs = True
    # Where in a request the provider takes a JSON schema.
    schema_key = None

    def __init__(self):
        self.replies, self.requests, self.refusals = deque(), [], []
        super().__init__()
        self.root = self.url.removesuffix("/v1")

    def say(self, *replies):
        self.replies.extend(Reply(it) if isinstance(it, str) else it for it in replies)

    @property
    def last(self):
        return json.dumps(self.requests[-1], ensure_ascii=False)

    async def respond(self, request):
        body = json.loads(await request.content.read() or "{}")
        if (about := self.describe(request)) is not None:
            return web.json_response(about)
        self.requests.append(body)
        try:
            self.check(body, request)
        except Refused as refusal:
            self.refusals.append(str(refusal))
            return self.error(400, str(refusal))
        reply = self.replies.popleft() if self.replies else Reply("OK.")
        if isinstance(reply, int):
            return self.error(reply, "a scripted failure")
        streams = body.get("stream") or "stream" in request.path.lower()
        return self.stream(reply, body) if streams else web.json_response(self.whole(reply, body))

    def describe(self, request):
        """The answer to a request about the model, which some integrations make first."""

    def error(self, status, message):
        return web.json_response({"error": {"code": status, "message": message}}, status=status)

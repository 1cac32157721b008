"""Routes that have the engine's own model answer, whole or as server-sent events."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Depends
from fastapi.sse import EventSourceResponse, ServerSentEvent
from llama_index.core.agent.workflow import AgentStream, ToolCall, ToolCallResult

from llamamem.agent.decisions import Decision
from llamamem.agent.opening import Asked
from llamamem.agent.replies import StreamingReply
from llamamem.dialects.intake import to_messages
from llamamem.errors import InputError, LlamaMemError
from llamamem.records.codec import storable_text
from llamamem.records.convert import to_chat_message
from llamamem.server import bodies, views
from llamamem.server.access import ReadingCaller, SessionId, UserId, Writer
from llamamem.server.memory_routes import SESSION
from llamamem.server.problems import describe_error, error_responses
from llamamem.session import Session

router = APIRouter(tags=["chat"], responses=error_responses(502))


class ChatCall(NamedTuple):
    """The arguments of a chat method, from a request."""

    session: Session
    message: Asked
    turn_id: str | None


def _chat_call(caller: Writer, user: UserId, session: SessionId, body: bodies.ChatBody) -> ChatCall:
    caller.check_may_recall_from(body.shared)
    if (body.message is None) == (not body.decisions):
        raise InputError("give either `message` or `decisions`")
    message: Asked
    if body.decisions:
        message = [
            Decision(
                it.call_id, it.approve, storable_text(it.reason), it.arguments, caller.grant.name
            )
            for it in body.decisions
        ]
    elif isinstance(body.message, str):
        message = body.message
    else:
        records = to_messages([{"role": "user", "content": body.message}], untrusted=True)
        if len(records) != 1:
            raise InputError("`message` takes text and attachments")
        message = to_chat_message(records[0])
    conversation = caller.engine.session(user, session, shared=body.shared, timezone=body.timezone)
    return ChatCall(conversation, message, body.turn_id)


async def _stream(call: Annotated[ChatCall, Depends(_chat_call)]) -> StreamingReply:
    """A dependency, so that bad input is refused before the response begins."""
    return await call.session.astream_chat(call.message, turn_id=call.turn_id)


@router.post(f"{SESSION}/chat", response_class=EventSourceResponse)
async def chat(
    stream: Annotated[StreamingReply, Depends(_stream)],
) -> AsyncIterator[ServerSentEvent]:
    """Answer a message, or go on after decisions, as server-sent events.

    The events are `delta`, `tool_call` and `tool_result`, then either `done`, whose data is what
    `reply` returns, or `error`. If the client leaves, the text so far is stored as cut.
    """
    try:
        async with aclosing(stream.stream_events()) as events:
            async for event in events:
                match event:
                    case AgentStream():
                        yield _event("delta", text=event.delta)
                    case ToolCall():
                        call = {"id": event.tool_id, "name": event.tool_name}
                        yield _event("tool_call", **call, arguments=event.tool_kwargs)
                    case ToolCallResult(tool_output=output):
                        call = {"id": event.tool_id, "name": event.tool_name}
                        yield _event(
                            "tool_result", **call, text=output.content, is_error=output.is_error
                        )
    except LlamaMemError as error:
        status, detail = describe_error(error)
        yield _event("error", status=status, detail=detail)
    else:
        yield _event("done", **views.ReplyView.model_validate(stream).model_dump())


@router.post(f"{SESSION}/reply", response_model=views.ReplyView)
async def reply(call: Annotated[ChatCall, Depends(_chat_call)]) -> object:
    """As `chat`, with the whole reply as one JSON object."""
    return await call.session.achat(call.message, turn_id=call.turn_id)


@router.get(f"{SESSION}/pending", response_model=list[views.PendingView])
async def pending(caller: ReadingCaller, user: UserId, session: SessionId) -> object:
    """The calls that wait for approval. Send `decisions` on them to `chat` or `reply`."""
    return await caller.engine.session(user, session).apending()


def _event(kind: str, /, **data: object) -> ServerSentEvent:
    return ServerSentEvent(event=kind, raw_data=json.dumps(data, default=str))

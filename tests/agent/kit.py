"""Asks in each of the four ways, and gives the reply itself."""

import asyncio


def _streamed(session, *arguments, **options):
    reply = session.stream_chat(*arguments, **options)
    reply.seen = list(reply.events())
    return reply


async def _astreamed(session, *arguments, **options):
    reply = await session.astream_chat(*arguments, **options)
    reply.seen = [event async for event in reply.stream_events()]
    return reply


ASK = {
    "sync": lambda session, *a, **k: session.chat(*a, **k),
    "async": lambda session, *a, **k: asyncio.run(session.achat(*a, **k)),
    "stream": _streamed,
    "astream": lambda session, *a, **k: asyncio.run(_astreamed(session, *a, **k)),
}

"""The CPU that a streamed turn takes, with many sessions at once and the model in another process.

Usage: python scripts/streaming_cpu.py [SESSIONS [TURNS]]. Only the window is on. To measure
another version, put its checkout first on PYTHONPATH.
"""

import asyncio
import json
import multiprocessing
import socket
import sys
import threading
import time

from aiohttp import web

from llamamem import create_engine

TOKENS = 100
SECONDS_PER_TOKEN = 0.02


async def stream_reply(request: web.Request) -> web.StreamResponse:
    await request.read()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    head = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    for left in range(TOKENS - 1, -1, -1):
        delta = {"role": "assistant", "content": "word "}
        choice = {"index": 0, "delta": delta, "finish_reason": None if left else "stop"}
        await response.write(f"data: {json.dumps(head | {'choices': [choice]})}\n\n".encode())
        await asyncio.sleep(SECONDS_PER_TOKEN)
    await response.write(b"data: [DONE]\n\n")
    return response


def serve(listener: socket.socket) -> None:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", stream_reply)
    web.run_app(app, sock=listener, backlog=4096, print=None)


async def measure(url: str, sessions: int, turns: int) -> None:
    config = {name: {"enabled": False} for name in ("recall", "summaries", "facts")}
    config |= {"store": {"type": "simple"}, "llm": {"base_url": url, "timeout": 300}}
    threads = 0

    async def converse(user_id: str, turns: int) -> None:
        nonlocal threads
        for _ in range(turns):
            reply = await engine.session(user_id).astream_chat("Tell me more")
            text = "".join([delta async for delta in reply.async_response_gen()])
            assert len(text.split()) == TOKENS
            threads = max(threads, threading.active_count())

    with create_engine(config) as engine:
        await converse("warm-up", 1)
        started = time.process_time()
        await asyncio.gather(*(converse(f"user {n}", turns) for n in range(sessions)))
        per_turn = (time.process_time() - started) / (sessions * turns)
    print(f"{per_turn * 1000:.1f} ms of CPU for a turn of {TOKENS} tokens; {threads} threads")


def main(sessions: int = 200, turns: int = 2) -> None:
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        server = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        server.start()
        asyncio.run(measure(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", sessions, turns))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

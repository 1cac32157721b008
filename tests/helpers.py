"""Short ways to write messages, and checks that several tests share."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

from llama_index.llms.openai.utils import to_openai_message_dicts

from llamamem.repository.lists import JOURNAL, parse_list_name
from llamamem.repository.names import BOOKKEEPING

ROOT = Path(__file__).parent.parent
WINDOW_ONLY = {name: {"enabled": False} for name in ("recall", "summaries", "facts")}


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def calls(*ids, arguments="{}"):
    function = {"name": "look_up", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id in ids]}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def turns(count, words=3):
    filler = " word" * words
    pairs = [
        (user(f"question {n}{filler}"), assistant(f"answer {n}{filler}")) for n in range(count)
    ]
    return [message for pair in pairs for message in pair]


def texts(messages):
    return [message.content for message in messages]


def roles(messages):
    """Such as "uata"."""
    return "".join(message.role.value[0] for message in messages)


def assert_valid_for_openai(messages):
    waiting = []
    for position, message in enumerate(to_openai_message_dicts(messages)):
        assert set(message) <= {"role", "content", "tool_calls", "tool_call_id"}
        assert message["role"] != "system" or position == 0
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting
        assert "tool_call_id" not in message
        waiting = [call["id"] for call in message.get("tool_calls", [])]
        assert all(waiting) and len(set(waiting)) == len(waiting)
    assert not waiting


async def _read(engine, message, **options):
    reply = await engine.astream_chat(message, **options)
    return "".join([delta async for delta in reply.async_response_gen()])


# The four ways to ask any chat engine. Each gives the reply's text.
WAYS = {
    "sync": lambda engine, *a, **k: engine.chat(*a, **k).response,
    "async": lambda engine, *a, **k: asyncio.run(engine.achat(*a, **k)).response,
    "stream": lambda engine, *a, **k: "".join(engine.stream_chat(*a, **k).response_gen),
    "astream": lambda engine, *a, **k: asyncio.run(_read(engine, *a, **k)),
}


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)


def sent_text(request):
    """All the text of a request to the scripted server."""
    return "\n".join(message["content"] or "" for message in request["messages"])


def deductible_facts(prompt):
    """Stands in for the model behind summaries and facts: it notes each stated deductible."""
    stated = re.findall(r"^(\d+)\. .*?(deductible is \$\d+)", prompt.text, re.MULTILINE)
    facts = [
        {"message": int(number), "quote": quote, "fact": f"The user's {quote}"}
        | {"topic": "deductible", "standing": False}
        for number, quote in stated
    ]
    return json.dumps({"facts": facts, "summary": "They talked.", "overall": "They talked."})


def raw_list(name):
    """A list of bytes, for tests of stores."""
    return parse_list_name(name)._replace(kind=JOURNAL)


def stored_users(store):
    """Those in the store itself, without its bookkeeping."""
    return [name for name in store.users() if not name.startswith(BOOKKEEPING)]

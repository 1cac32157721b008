"""The MCP tools, through the SDK's own client."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.helpers import ROOT, user
from tests.server.conftest import bearer

OFFLINE = "llm: null\nrecall: {embedding: {class: llamamem.testing.KeywordEmbedding, model: any}}"


@asynccontextmanager
async def over_http(url, token, mode="auto"):
    async with (
        httpx2.AsyncClient(headers=bearer(token), trust_env=False, timeout=60) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


async def found(client, query, **arguments):
    result = await client.call_tool("search", {"query": query, **arguments})
    return [memory["text"] for memory in result.structured_content["memories"]]


async def remember_search_and_forget(client):
    tools = {
        it.name: set(it.input_schema["properties"]) for it in (await client.list_tools()).tools
    }
    assert tools == {
        "search": {"query", "limit"},
        "remember": {"text"},
        "forget": {"about", "dry_run"},
    }
    await client.call_tool("remember", {"text": "My deductible is $750."})
    await client.call_tool("forget", {"about": "deductible", "dry_run": True})
    assert await found(client, "deductible") == ["My deductible is $750."]
    forgotten = await client.call_tool("forget", {"about": "deductible"})
    assert forgotten.structured_content["removed"]
    assert await found(client, "deductible") == []
    assert (await client.call_tool("search", {"query": "x", "limit": 0})).is_error


def test_over_stdio(tmp_path):
    (tmp_path / "c.yaml").write_text(OFFLINE)
    arguments = ["-m", "llamamem", "mcp", "--user", "dana", "-c", "c.yaml"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = StdioServerParameters(
        command=sys.executable, args=arguments, cwd=tmp_path, env=environment
    )

    async def use():
        async with Client(command, mode="legacy") as client:
            await remember_search_and_forget(client)

    asyncio.run(use())


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_over_http(url, engine, mode):
    async def use():
        async with over_http(url, "acme-dana", mode) as client:
            await remember_search_and_forget(client)

    asyncio.run(use())
    assert [it.actor for it in engine.tenant("acme").audit("dana")] == ["acme-dana"]


def test_the_token_decides_the_user_and_what_they_may_do(url, engine, http):
    engine.add([user("My deductible is $750.")], "dana")
    engine.add([user("My deductible is $200.")], "sam")

    async def use():
        async with over_http(url, "dana-reading") as dana, over_http(url, "acme-dana") as namesake:
            asked = [found(it, "deductible", user_id="sam", user="sam") for it in (dana, namesake)]
            assert await asyncio.gather(*asked) == [["My deductible is $750."], []]
            for name, arguments in (
                ("remember", {"text": "Hi"}),
                ("forget", {"about": "deductible"}),
            ):
                refused = await dana.call_tool(name, arguments)
                assert refused.is_error and "read-only" in refused.content[0].text

    asyncio.run(use())
    assert [it.messages for it in engine.sessions("dana")] == [1]
    unlimited = http.post("/mcp", json={})
    assert unlimited.status_code == 403 and "one user" in unlimited.text

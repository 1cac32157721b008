"""A claims assistant for two insurers, on Redis. Any worker can take any request.

It cites each insurer's own policy, streams what its tools do, and pays only after approval.

    export REDIS_URL=redis://localhost OPENAI_API_KEY=...
    uv run --extra server uvicorn scripts.examples.claims_service:app --workers 2
    curl -N localhost:8000/acme/sessions/june -H 'X-User: dana' --json '{"message": "Pay CLM-1"}'
"""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from llama_index.core import VectorStoreIndex
from llama_index.core.agent.workflow import AgentStream, ToolCall, ToolCallResult
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.schema import TextNode
from llama_index.core.workflow import Context, Event
from llama_index.vector_stores.qdrant import QdrantVectorStore
from pydantic import BaseModel
from qdrant_client import QdrantClient

from llamamem import CallId, Decision, InputError, LlamaMemError, Session, create_engine, tool
from llamamem.agent.replies import StreamingReply
from llamamem.recall.local_model import LocalEmbedder

Insurer = Literal["acme", "birch"]

CONFIG = {"llm": {"temperature": 0}, "store": {"type": "redis", "url": "${REDIS_URL}"}}
PROMPT = "You are a helpful assistant for customers of {}. Cite documents by number, as in [1]."
# Stands for the insurers' own systems. The amounts are in dollars.
CLAIMS = {("acme", "dana"): {"CLM-1": 1250}, ("birch", "dana"): {"CLM-7": 400}}


class Progress(Event):
    note: str


def tools_for(insurer: Insurer) -> list:
    # The model can neither see nor set `session` and `key`, so it cannot act for anyone else.
    def find_claim(claim_id: str, session: Session, ctx: Context) -> str:
        """Look up one of this customer's claims."""
        ctx.write_event_to_stream(Progress(note=f"Asking the claims system about {claim_id}"))
        amount = CLAIMS.get((insurer, session.user_id), {}).get(claim_id)
        return f"{claim_id} is approved for ${amount}." if amount else f"No claim {claim_id}."

    @tool(approval=True)
    def pay_claim(claim_id: str, session: Session, key: CallId) -> str:
        """Pay one of this customer's approved claims."""
        if not (amount := CLAIMS.get((insurer, session.user_id), {}).get(claim_id)):
            return f"No claim {claim_id}."
        with closing(sqlite3.connect("payments.sqlite3")) as bank, bank:
            bank.execute("CREATE TABLE IF NOT EXISTS payments (key UNIQUE, claim UNIQUE, amount)")
            bank.execute("INSERT INTO payments VALUES (?, ?, ?)", (str(key), claim_id, amount))
        return f"Paid ${amount} for {claim_id}."

    return [find_claim, pay_claim]


class MiniLM(BaseEmbedding):
    """The local model that llamamem has fetched anyway. Any LlamaIndex embedding model will do."""

    def _get_text_embedding(self, text: str) -> list[float]:
        return LocalEmbedder().query(text).tolist()

    _get_query_embedding = _get_text_embedding

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return self._get_text_embedding(query)


def policy_index(insurer: Insurer) -> VectorStoreIndex:
    """Each worker indexes these few lines for itself. Give `QdrantClient` a URL to share one."""
    clauses = (Path(__file__).parent / "policies" / f"{insurer}.md").read_text().split("\n\n")
    nodes = [
        TextNode(text=text.strip(), metadata={"clause": number})
        for number, text in enumerate(clauses, 1)
    ]
    store = QdrantVectorStore(insurer, client=QdrantClient(":memory:"))
    index = VectorStoreIndex.from_vector_store(store, embed_model=MiniLM())
    index.insert_nodes(nodes)
    return index


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.policies = {insurer: policy_index(insurer) for insurer in ("acme", "birch")}
    async with create_engine(CONFIG) as app.state.engine:
        yield


app = FastAPI(lifespan=lifespan)
# A stand-in for your own login: take the user's id from a verified token, not from the client.
User = Annotated[str, Header(alias="X-User")]


def open_session(insurer: Insurer, session_id: str, user_id: User) -> Session:
    return app.state.engine.tenant(insurer).session(user_id, session_id)


Chat = Annotated[Session, Depends(open_session)]


class Ask(BaseModel):
    # A question, or decisions on the calls that wait: {"call_id": …, "is_approved": true}.
    message: str | list[Decision]
    # A client that retries with the same id gets the same reply, and no tool runs twice.
    turn_id: str | None = None


async def start_turn(insurer: Insurer, session: Chat, ask: Ask) -> StreamingReply:
    """A dependency, so that bad input is still an error status and not an event."""
    return await session.astream_chat(
        ask.message,
        turn_id=ask.turn_id,
        system_prompt=PROMPT.format(insurer.title()),
        tools=tools_for(insurer),
        retriever=app.state.policies[insurer].as_retriever(similarity_top_k=2),
    )


@app.post("/{insurer}/sessions/{session_id}", response_class=EventSourceResponse)
async def chat(
    reply: Annotated[StreamingReply, Depends(start_turn)],
) -> AsyncIterator[ServerSentEvent]:
    try:
        async for event in reply.stream_events():
            match event:
                case AgentStream():
                    yield ServerSentEvent(event="text", data=event.delta)
                case ToolCall():
                    yield ServerSentEvent(event="tool", data={event.tool_name: event.tool_kwargs})
                case Progress():
                    yield ServerSentEvent(event="progress", data=event.note)
                case ToolCallResult():
                    yield ServerSentEvent(event="result", data=event.tool_output.content)
    except LlamaMemError:
        yield ServerSentEvent(event="error", data="Please try again shortly.")
        return
    citations = [{**node.metadata, "text": node.text} for node in reply.source_nodes]
    yield ServerSentEvent(event="done", data={"citations": citations, "pending": reply.pending})


@app.get("/{insurer}/sessions/{session_id}")
async def history(session: Chat, limit: int = 20, before: str | None = None) -> object:
    page = await session.amessages(limit, before)
    messages = [{"id": it.id, "role": it.role, "text": it.text} for it in page]
    return {"messages": messages, "pending": await session.apending()}


@app.get("/{insurer}/sessions")
async def sidebar(insurer: Insurer, user_id: User, before: str | None = None) -> object:
    return await app.state.engine.tenant(insurer).asessions(user_id, 20, before=before)


@app.delete("/{insurer}/me")
async def forget_me(insurer: Insurer, user_id: User) -> object:
    return await app.state.engine.tenant(insurer).aerase(user_id)


@app.exception_handler(LlamaMemError)
def refuse(request: Request, error: LlamaMemError) -> JSONResponse:
    if isinstance(error, InputError):
        return JSONResponse({"error": str(error)}, 400)
    return JSONResponse({"error": "Please try again shortly."}, 503)

"""Routes that add to a user's memory and read it."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response

from llamamem.adapters.responses_items import ITEMS_KEY
from llamamem.client_context import fenced_users
from llamamem.dialects.intake import to_messages
from llamamem.errors import InputError
from llamamem.records.message import split_turns
from llamamem.runtime.pools import SLOW
from llamamem.server import bodies, views
from llamamem.server.access import ReadingCaller, RecordId, SessionId, UserId, Writer

# Routes that are plain functions run on FastAPI's threads, so they may block.
router = APIRouter()

USER = "/users/{user}"
SESSION = f"{USER}/sessions/{{session}}"
Limit = Annotated[int, Query(ge=1, le=bodies.MAX_PAGE)]


@router.get("/health", tags=["service"], response_model=views.HealthView)
async def health(caller: ReadingCaller) -> object:
    """503 if the store cannot be used. Otherwise `ok` says whether all else works too."""
    status = await caller.engine.astatus(caller.grant.user)
    if status.store.error:
        raise HTTPException(503, status.store.error)
    return status


@router.get("/token", tags=["service"], response_model=views.GrantView)
async def token(caller: ReadingCaller) -> object:
    """The name and the limits of the caller's token."""
    return caller.grant


@router.get("/users", tags=["users"])
def users(
    request: Request,
    caller: ReadingCaller,
    q: str = "",
    after: str | None = None,
    limit: Limit = 50,
) -> views.UsersView:
    """The ids that hold `q`, sorted. `after` is the last id of the previous page."""
    if caller.grant.user is not None:
        raise HTTPException(403, "a token that is limited to one user cannot list users")
    found, total = request.app.state.user_listing.page(caller.engine, q, after, limit)
    return views.UsersView(users=found, total=total)


@router.post(f"{SESSION}/messages", tags=["memory"])
def add(caller: Writer, user: UserId, session: SessionId, body: bodies.AddBody) -> views.AddedView:
    """Store messages without a reply: all of them, or none if one is bad."""
    if body.fence is not None:
        caller.check_may_recall_from(fenced_users(body.fence))
    messages = to_messages(body.messages, untrusted=True)
    if any(ITEMS_KEY in it.metadata for it in messages):  # It would go to a model unchecked.
        raise InputError(f"the metadata key {ITEMS_KEY} is reserved")
    caller.engine.add(messages, user, session, fence=body.fence)
    return views.AddedView(added=len(messages))


@router.post(f"{SESSION}/context", tags=["memory"])
async def context(
    caller: ReadingCaller, user: UserId, session: SessionId, body: bodies.ContextBody
) -> views.ContextView:
    """The prompt for a question, for a client that calls its own model. It stores nothing."""
    caller.check_may_recall_from(body.shared)

    def build() -> views.ContextView:
        found = caller.engine.context(user_id=user, session_id=session, **dict(body))
        return views.ContextView.model_validate(found)

    return await SLOW.run(build)  # A plain route would change threads twice.


@router.post(f"{SESSION}/preview", tags=["memory"], response_model=views.ExplanationView)
async def preview(
    caller: ReadingCaller, user: UserId, session: SessionId, body: bodies.ContextBody
) -> object:
    """What the prompt for a question would hold, and where its tokens would go."""
    caller.check_may_recall_from(body.shared)
    found = await caller.engine.acontext(user_id=user, session_id=session, **dict(body))
    return found.explanation


@router.post(f"{USER}/search", tags=["memory"], response_model=views.SearchView)
async def search(caller: ReadingCaller, user: UserId, body: bodies.SearchBody) -> object:
    """The best matches in a user's memory."""
    return {
        "hits": await caller.engine.asearch(user_id=user, **body.model_dump(exclude_unset=True))
    }


@router.get(f"{USER}/sessions", tags=["sessions"])
def sessions(
    caller: ReadingCaller, user: UserId, limit: Limit = 50, before: str | None = None
) -> list[views.SessionInfoView]:
    """The newest sessions, oldest first. `before` is the first id of the previous page."""
    engine = caller.engine
    return [
        views.SessionInfoView(
            **asdict(it), pending=len(engine.session(user, it.session_id).pending())
        )
        for it in engine.sessions(user, limit, before=before)
    ]


@router.patch(SESSION, tags=["sessions"], status_code=204, response_class=Response)
def describe(caller: Writer, user: UserId, session: SessionId, body: bodies.DetailsBody) -> None:
    """Set a session's title or metadata."""
    caller.engine.session(user, session).describe(body.title, body.metadata)


@router.get(f"{SESSION}/messages", tags=["sessions"])
def messages(
    caller: ReadingCaller,
    user: UserId,
    session: SessionId,
    limit: Limit = 100,
    before: str | None = None,
) -> list[views.MessageView]:
    """The newest messages, oldest first. `before` is the first id of the previous page."""
    found = caller.engine.session(user, session).messages(limit, before)
    return list(map(views.MessageView.of, found))


@router.get(
    f"{SESSION}/messages/{{id}}/explanation",
    tags=["sessions"],
    response_model=views.ExplanationView,
)
def explain(
    caller: ReadingCaller, user: UserId, session: SessionId, message_id: RecordId
) -> object:
    """What the model was sent in the turn that this message belongs to."""
    conversation = caller.engine.session(user, session)
    for turn in split_turns(conversation.messages()):
        if any(it.id == message_id for it in turn):
            found = conversation.explain(turn[0])
            hits = (*found.recalled.hits, *found.recalled.missed)
            caller.check_may_recall_from(it.owner for it in hits if it.owner is not None)
            return found
    raise HTTPException(404, "the session has no message with that id")


@router.get(f"{USER}/facts", tags=["facts"], response_model=list[views.FactView])
async def facts(caller: ReadingCaller, user: UserId, history: bool = False) -> object:
    """Current facts, oldest first. With `history`, replaced ones too."""
    return await caller.engine.afacts(user, history)


@router.post(f"{USER}/facts", tags=["facts"], response_model=views.FactView)
async def add_fact(caller: Writer, user: UserId, body: bodies.FactBody) -> object:
    """Add a fact, or correct the current one on its topic."""
    return await caller.engine.aadd_fact(user, **dict(body), actor=caller.grant.name)


@router.post(
    f"{USER}/facts/{{id}}/remove", tags=["facts"], status_code=204, response_class=Response
)
async def remove_fact(caller: Writer, user: UserId, fact_id: RecordId) -> None:
    """Remove a fact and its history. The message that it quotes stays."""
    await caller.engine.aremove_fact(user, fact_id, actor=caller.grant.name)

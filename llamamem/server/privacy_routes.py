"""Routes that hand a user's data over, or remove it. The token's name is the actor."""

from typing import Any

from fastapi import APIRouter

from llamamem.server import bodies, views
from llamamem.server.access import ReadingCaller, SessionId, UserId, Writer
from llamamem.server.memory_routes import SESSION, USER

router = APIRouter(tags=["privacy"])


@router.get(USER)
def holdings(caller: ReadingCaller, user: UserId) -> views.HoldingsView:
    """How much is held on a user: what an export has, and what an erasure removes."""
    sessions = caller.engine.sessions(user)
    return views.HoldingsView(
        sessions=len(sessions),
        messages=sum(it.messages for it in sessions),
        facts=len(caller.engine.facts(user, history=True)),
    )


@router.get(f"{USER}/export")
def export(caller: ReadingCaller, user: UserId) -> dict[str, Any]:
    """All that is held on a user."""
    return caller.engine.export(user, actor=caller.grant.name)


@router.post(f"{USER}/forget", response_model=views.ForgottenView)
async def forget(caller: ReadingCaller, user: UserId, body: bodies.ForgetBody) -> object:
    """Remove chosen messages, or those about a subject, with all that repeats them."""
    if not body.dry_run:
        caller.check_may_write()
    return await caller.engine.aforget(user, **dict(body), actor=caller.grant.name)


@router.get(f"{USER}/audit", response_model=list[views.AuditView])
async def audit(caller: ReadingCaller, user: UserId) -> object:
    """Who exported, removed, edited or approved something of this user's, oldest first."""
    return await caller.engine.aaudit(user)


# This is the only DELETE. URL libraries cut "/users/ann/sessions/.." to "/users/ann", so a DELETE
# of a session or a fact with the id ".." would erase Ann.
@router.delete(USER, response_model=views.ReceiptView)
async def erase(caller: Writer, user: UserId) -> object:
    """Remove a user from every layer."""
    return await caller.engine.aerase(user, actor=caller.grant.name)


@router.post(f"{SESSION}/erase", response_model=views.ReceiptView)
async def erase_session(caller: Writer, user: UserId, session: SessionId) -> object:
    """Remove one session, with all that was derived from it."""
    return await caller.engine.aerase(user, session, actor=caller.grant.name)

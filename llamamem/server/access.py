"""FastAPI dependencies that work out who is calling, and refuse what their token does not allow."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Query, Request

from llamamem.engine import Engine
from llamamem.errors import InputError
from llamamem.repository.names import decode_id
from llamamem.server.bearer_tokens import Grant

# URL libraries drop or resolve these ids as path segments, so each is written after "=".
_MARKED_IDS = {"=": "", "=.": ".", "=..": ".."}
_ID_HELP = "Percent-encoded. Write the ids `.`, `..` and the empty one after `=`."


@dataclass(frozen=True)
class Caller:
    """A request's token, and the engine of the tenant that it acts in."""

    grant: Grant
    engine: Engine

    @classmethod
    def of(cls, request: Request, tenant: str | None = None) -> Caller:
        """The caller of a request that has passed the gate."""
        grant, engine = request.auth, request.app.state.engine
        if grant.tenant is not None or grant.user is not None:
            if tenant not in (None, grant.tenant):
                raise HTTPException(403, "this token cannot act in that tenant")
            tenant = grant.tenant
        return cls(grant, engine if tenant is None else engine.tenant(tenant))

    def check_may_write(self) -> None:
        """Refuse a read-only token."""
        if self.grant.read_only:
            raise HTTPException(403, "this token is read-only")

    def check_may_recall_from(self, user_ids: Iterable[str]) -> None:
        """Refuse a user's token the memories that were not shared with it."""
        allowed = {self.grant.user, *self.grant.shared}
        if self.grant.user is not None and not allowed.issuperset(user_ids):
            raise HTTPException(403, "this token cannot recall from that user's memory")


async def _caller(
    request: Request,
    tenant: Annotated[str | None, Query(description="For a token without limits.")] = None,
) -> Caller:
    # A misspelt `tenant`, or a `dry_run` that is ignored, could erase the wrong data.
    if request.method != "GET" and (unknown := request.query_params.keys() - {"tenant"}):
        raise InputError(f"there is no query parameter {min(unknown)[:40]!r} here")
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise InputError("a query parameter is given twice")
    return Caller.of(request, tenant)


ReadingCaller = Annotated[Caller, Depends(_caller)]


async def _writer(caller: ReadingCaller) -> Caller:
    caller.check_may_write()
    return caller


async def _user_id(request: Request, user: Annotated[str, Path(description=_ID_HELP)]) -> str:
    user_id = _decoded(user)
    if request.auth.user not in (None, user_id):
        raise HTTPException(403, "this token is limited to another user")
    return user_id


async def _session_id(session: Annotated[str, Path(description=_ID_HELP)]) -> str:
    return _decoded(session)


async def _record_id(id: str) -> str:
    return _decoded(id)


def _decoded(segment: str) -> str:
    try:
        return _MARKED_IDS[segment] if segment in _MARKED_IDS else decode_id(segment)
    except UnicodeError:
        raise InputError("an id in the path is not percent-encoded UTF-8") from None


Writer = Annotated[Caller, Depends(_writer)]
UserId = Annotated[str, Depends(_user_id)]
SessionId = Annotated[str, Depends(_session_id)]
RecordId = Annotated[str, Depends(_record_id)]

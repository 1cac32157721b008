"""`engine.forget`: finds what is to go, removes it behind the erasure fence, and says what went."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from llamamem.errors import InputError
from llamamem.privacy.audit import AuditLog
from llamamem.privacy.forget_plan import ForgetPlan
from llamamem.privacy.selection import ForgetRequest
from llamamem.privacy.subject import Subject
from llamamem.recall.ranking.matching import CALIBRATIONS
from llamamem.recall.service import Recall
from llamamem.records.codec import storable_text
from llamamem.records.message import Message
from llamamem.records.prompt_record import Hit
from llamamem.repository.core import Repository
from llamamem.repository.fence import current_fence
from llamamem.repository.retrying import until_committed
from llamamem.runtime.tracing import span

MAX_SUBJECT_CHARS = 2000
SEARCHED_PASSAGES = 300


@dataclass(frozen=True)
class ForgetReceipt:
    """What was forgotten or, after a dry run, what would be."""

    # Each message and fact that goes, oldest first. A fork's copy is listed once.
    matches: tuple[Hit, ...]
    # The sessions that lose messages. Copies in forks count here.
    sessions: int
    messages: int
    summaries: int
    facts: int
    prompts: int
    # Given ids that name nothing of this user's.
    unknown_ids: tuple[str, ...]
    # Sessions whose state, metadata or given title also holds it. Those are the caller's to change.
    still_held_in: tuple[str, ...]
    dry_run: bool


class Forgetter:
    """Forgets parts of any user's memory."""

    def __init__(self, repository: Repository, recall: Recall, can_search: bool) -> None:
        """Unless it `can_search`, a subject is found by its words alone."""
        self._repository, self._recall, self._can_search = repository, recall, can_search

    def forget(
        self,
        owner: str,
        about: str | None,
        ids: Iterable[str] = (),
        *,
        dry_run: bool = False,
        actor: str | None = None,
        asking: Sequence[Message] = (),
    ) -> ForgetReceipt:
        """`asking` is the turn that asks for this, if one does. It goes on, without its words."""
        request = self._request(owner, about, ids)
        own_fence = current_fence(self._repository, owner) if asking else None

        def attempt() -> ForgetPlan:
            plan = ForgetPlan(self._repository, owner, request, asking)
            if plan.has_changes and not dry_run:
                self._recall.before_removal(owner)
                with own_fence.own_removal() if own_fence else nullcontext():
                    plan.commit()
            return plan

        with span("forget") as counts:
            plan = until_committed(attempt)
            counts.update(plan.counts)
        if not dry_run:
            audit = AuditLog.of(self._repository, owner)
            audit.record_done("forget", owner, actor, plan.counts)
            self._repository.scrub()
        relevance = {source: it for source, _, it in sorted(request.found, key=lambda it: it[2])}
        return ForgetReceipt(
            matches=plan.matches(relevance),
            **plan.counts,
            unknown_ids=plan.selection.unknown_ids,
            still_held_in=plan.still_held(),
            dry_run=dry_run,
        )

    def _request(self, owner: str, about: str | None, ids: Iterable[str]) -> ForgetRequest:
        given = None if isinstance(ids, str) or not isinstance(ids, Iterable) else list(ids)
        if given is None or not all(isinstance(it, str) for it in given):
            raise InputError("`message_ids` takes a list of ids, each a string")
        if about is None:
            if ids == ():
                raise InputError("say what to forget, with `about` or `message_ids`")
            return ForgetRequest(subject=None, ids=given)
        if not isinstance(about, str) or not about.strip() or len(about) > MAX_SUBJECT_CHARS:
            raise InputError(f"`about` takes a subject of 1 to {MAX_SUBJECT_CHARS:,} characters")
        about = storable_text(about)
        if not self._can_search:
            return ForgetRequest(subject=Subject(about), ids=given)
        # This waits for every vector, so that the next run finds what a dry run found.
        model = self._recall.inspect(owner, lambda source: source.model or "").lower()
        hits = self._recall.search(about, owner, SEARCHED_PASSAGES)
        return ForgetRequest(
            subject=Subject(about),
            ids=given,
            found=[(hit.source_id, hit.text, hit.relevance) for hit in hits],
            is_calibrated=any(name in model for name in CALIBRATIONS),
        )

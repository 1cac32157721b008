"""What background work is waiting, what was given up, and what it has cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llamamem.distill.spending import counts_of
from llamamem.distill.task import Task
from llamamem.repository.lists import MESSAGES
from llamamem.repository.names import decode_id, scope_of, user_id_of
from llamamem.repository.session_log import SessionLog, SessionLogs

# The status of a whole store or tenant looks at no more than these, so that it stays cheap.
SAMPLED_USERS, SAMPLED_SESSIONS = 50, 200


@dataclass(frozen=True)
class Failure:
    """A batch that was given up: the messages [start, stop) of one session."""

    user_id: str
    session_id: str
    start: int
    stop: int
    reason: str
    # The user's tenant within the engine that was asked, if they are in one.
    tenant: str | None = None


@dataclass
class TaskStatus:
    """The state of summaries, or of facts."""

    # Sessions for which `flush()` has work. A long backlog is estimated from a sample.
    pending: int = 0
    failures: list[Failure] = field(default_factory=list)
    # Facts that the model claimed and the user's words did not bear out.
    dropped: int = 0
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # What is holding this process's work up, until a batch next succeeds.
    delayed_by: str | None = None


def all_sessions(logs: SessionLogs, owner: str) -> list[SessionLog]:
    """A user's sessions that have messages, the least recently written first."""
    heads = sorted(logs.repository.lists(owner).items(), key=lambda it: it[1].written)
    return [
        logs.log(owner, session_id)
        for (_, kind, session_id), _ in heads
        if kind is MESSAGES and session_id is not None
    ]


class StatusReader:
    """Fills in `found`, which holds a status for each task by its name."""

    def __init__(
        self, logs: SessionLogs, tasks: Sequence[Task[Any]], found: dict[str, TaskStatus]
    ) -> None:
        self._logs, self._tasks, self._found = logs, tasks, found

    def count_user(self, owner: str) -> None:
        """Count all of one user's sessions and stored batches."""
        sessions = all_sessions(self._logs, owner)
        self._count_pending(sessions, len(sessions))
        self._set_usage(self._read_batches(sessions, scope_of(owner)))

    def count_scope(self, scope: str, totals: Counter[str]) -> None:
        """Count a tenant, or the whole store, from the backlog and the running totals."""
        pending_work, kinds = (
            self._logs.repository.pending_work,
            [task.kind for task in self._tasks],
        )
        owners, count = pending_work.owners(kinds, scope, SAMPLED_USERS)
        waiting = [
            self._logs.log(owner, session_id)
            for owner in owners
            for session_id in pending_work.visit(owner, kinds).sessions
        ]
        step = max(len(waiting) / SAMPLED_SESSIONS, 1)
        sample = [waiting[int(n * step)] for n in range(min(len(waiting), SAMPLED_SESSIONS))]
        self._count_pending(sample, len(waiting) * count / max(len(owners), 1))
        failed, _ = pending_work.failed.members(scope, SAMPLED_USERS)
        for owner in failed:
            self._read_batches(all_sessions(self._logs, owner), scope)
        self._read_batches([it for it in sample if it.owner not in failed], scope)
        self._set_usage(totals)

    def _count_pending(self, sample: Sequence[SessionLog], out_of: float) -> None:
        for task in self._tasks:
            pending = sum(task.is_pending(task.cursor(session)) for session in sample)
            self._found[task.kind.name].pending = round(pending * out_of / max(len(sample), 1))

    def _read_batches(self, sessions: Sequence[SessionLog], scope: str) -> Counter[str]:
        """List these sessions' failures, and return what their batches cost."""
        usage: Counter[str] = Counter()
        seen: set[tuple[str, str]] = set()  # Forks hold copies of batches.
        for session in sessions:
            owner, name = session.key
            lists = [task.kind.of(name) for task in self._tasks]
            tenant = decode_id(scope_of(owner).removeprefix(scope)[:-1]) or None
            for list_id, stored in zip(
                lists, session.repository.read_many(owner, lists), strict=True
            ):
                for batch in stored.records:
                    if (owner, batch.id) in seen:
                        continue
                    seen.add((owner, batch.id))
                    usage += counts_of(list_id.kind.name, batch)
                    if batch.failure:
                        where = user_id_of(owner), name, batch.start, batch.stop
                        failure = Failure(*where, batch.failure, tenant)
                        self._found[list_id.kind.name].failures.append(failure)
        return usage

    def _set_usage(self, usage: Counter[str]) -> None:
        for kind, status in self._found.items():
            status.calls, status.dropped = usage[f"{kind}.calls"], usage[f"{kind}.dropped"]
            status.prompt_tokens = usage[f"{kind}.prompt_tokens"]
            status.completion_tokens = usage[f"{kind}.completion_tokens"]

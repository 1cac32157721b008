"""Calls that wait for approval, and the decisions on them."""

import json
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from llamamem.agent.tools import Toolbox
from llamamem.errors import InputError
from llamamem.privacy.audit import AuditLog, check_actor
from llamamem.privacy.masking import MASK
from llamamem.records.calls import StoredCall, calls_with_results
from llamamem.records.codec import storable_json, storable_text
from llamamem.records.message import Message, is_reply, parsed_arguments, split_turns
from llamamem.records.session_extras import Approval
from llamamem.repository.open_turn import OpenTurn
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog
from llamamem.repository.tail import Tail


@dataclass(frozen=True)
class Decision:
    """An approval or a refusal. Give a list of them to any chat method, as its message."""

    call_id: str
    is_approved: bool
    reason: str = ""
    # What the decider saw. If given, the stored call must have exactly these, once masked.
    arguments: dict[str, Any] | None = None
    # Who decided, for the audit log.
    actor: str | None = None

    def __post_init__(self) -> None:
        check_actor(self.actor)
        # A form's "false" must not pass for an approval.
        kinds = {"call_id": str, "is_approved": bool, "reason": str}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind):
                raise InputError(f"`{name}` must be a {kind.__name__}, not {type(value).__name__}")
        object.__setattr__(self, "reason", storable_text(self.reason))


@dataclass(frozen=True)
class PendingCall:
    """A tool call that is stored, and does not run until it is approved."""

    id: str
    name: str
    arguments: dict[str, Any]
    # `privacy.redact` hid part of the arguments, so `approve` must be given the real ones.
    is_masked: bool = False

    @classmethod
    def of(cls, call: StoredCall) -> PendingCall:
        """A stored call as its decider sees it."""
        return cls(
            call.key, call.name, deepcopy(parsed_arguments(call.block) or {}), call.is_masked
        )

    def approve(
        self, *, arguments: dict[str, Any] | None = None, actor: str | None = None
    ) -> Decision:
        """Let it run once, with these arguments. A masked call needs its real `arguments`."""
        return Decision(self.id, True, arguments=arguments or self.arguments, actor=actor)

    def refuse(self, reason: str = "", *, actor: str | None = None) -> Decision:
        """Keep it from running. The model is told the reason."""
        return Decision(self.id, False, reason, actor=actor)


def pending_calls(log: SessionLog) -> list[PendingCall]:
    """The session's calls that wait for a decision."""
    return list(map(PendingCall.of, log.waiting(log.tail())[0]))


def decided_turn(
    log: SessionLog, tail: Tail, decisions: Sequence[Decision], turn_id: str | None, tools: Toolbox
) -> list[Message]:
    """The stored turn that the decisions are for, once they are seen to be valid."""
    keys = [decision.call_id for decision in decisions]
    if len(set(keys)) < len(keys):
        raise InputError("there are two decisions for one call")
    # A late repeat of a request is for a turn that has left the tail.
    if not (turn := _turn_with(keys, tail) or _turn_with(keys, log.read())):
        raise _not_waiting()
    calls = {call.key: call for call, _ in calls_with_results(turn)}
    waiting = {call.key for call in log.waiting(tail)[0]}
    if not waiting.issuperset(keys):
        if (waiting and not turn_id) or not _is_repeat(log, turn, decisions, turn_id):
            raise _not_waiting()
        return turn
    for decision in decisions:
        call = calls[decision.call_id]
        arguments = decision.arguments
        if call.is_masked and decision.is_approved:
            if (
                arguments is None
                or MASK * 4 in json.dumps(storable_json(arguments))
                or arguments == parsed_arguments(call.block)
            ):
                raise InputError(
                    f"the call to {call.name} was stored with masked arguments; approve it with "
                    "the real ones, as in `call.approve(arguments={...})`, or refuse it"
                )
            arguments = log.repository.redactor.value(arguments)
        if decision.is_approved and arguments not in (None, parsed_arguments(call.block)):
            raise InputError(
                f"the approval is for other arguments than the call to {call.name} has"
            )
        if decision.is_approved and not tools.get(call.name):
            raise InputError(f"there is no tool named {call.name} to run; pass it in `tools=`")
    return turn


def store_decisions(
    turn: OpenTurn, decisions: Sequence[Decision], turn_id: str | None, tools: Toolbox
) -> list[StoredCall]:
    """Store the decisions in one commit. Returns the calls that this commit approved."""
    log = turn.log

    def attempt() -> list[StoredCall]:
        tail = log.tail()
        waiting, guard = log.waiting(tail)
        decided_turn(log, tail, decisions, turn_id, tools)
        calls = {call.key: call for call in waiting}
        if not (new := [it for it in decisions if it.call_id in calls]):
            return []
        records = [Approval(it.call_id, it.is_approved, turn_id) for it in new]
        refused = [it for it in new if not it.is_approved]
        results = [calls[it.call_id].refusal(it.reason, tail.messages) for it in refused]
        log.commit(tail, results, *[it._replace(records=records) for it in guard], fence=turn.fence)
        _audit(log, new)
        return [_unmasked(calls[it.call_id], it) for it in new if it.is_approved]

    approved = until_committed(attempt)
    turn.reload()
    return approved


def _turn_with(keys: Sequence[str], tail: Tail) -> list[Message]:
    for turn in reversed(split_turns(tail.history)):
        is_whole = turn[0].role == "user" or tail.start == 0
        if is_whole and {call.key for call, _ in calls_with_results(turn)}.issuperset(keys):
            return turn
    return []


def _unmasked(call: StoredCall, approval: Decision) -> StoredCall:
    """The call as it is to run. The real arguments of a masked one are never stored."""
    if not call.is_masked:
        return call
    real = call.block | {"tool_kwargs": approval.arguments}
    blocks = [real if block is call.block else block for block in call.step.blocks]
    return call._replace(step=replace(call.step, blocks=blocks, masked=()))


def _audit(log: SessionLog, decisions: Sequence[Decision]) -> None:
    audit = AuditLog.of(log.repository, log.owner)
    tally = Counter((it.is_approved, it.actor) for it in decisions)
    for (is_approved, actor), calls in tally.items():
        audit.record_done(
            "approve" if is_approved else "refuse", log.owner, actor, {"calls": calls}
        )


def _is_repeat(
    log: SessionLog, turn: Sequence[Message], decisions: Sequence[Decision], turn_id: str | None
) -> bool:
    """Whether the same decisions were stored by a request that failed, or that had this id."""
    stored = log.approvals().records
    if any(map(is_reply, turn)):
        stored = [it for it in stored if turn_id and it.turn_id == turn_id]
    made = {(it.call, it.is_granted) for it in stored}
    return all((it.call_id, it.is_approved) in made for it in decisions)


def _not_waiting() -> InputError:
    return InputError(
        "a decision is for a call that is not waiting in this session: it was decided already, "
        "or a newer message refused it. `session.pending()` lists those that wait"
    )

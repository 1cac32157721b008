"""Sends recorded user messages through the configured agent again, in a scratch store."""

import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Unpack

from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.llms import LLM

from llamamem.agent.tools import ToolLike
from llamamem.config import ConfigSource, load_config
from llamamem.dialects.chat_dicts import Json
from llamamem.engine import Engine
from llamamem.errors import InputError, ModelError
from llamamem.factory import create_engine
from llamamem.records.convert import to_chat_message
from llamamem.records.message import Message, split_turns
from llamamem.records.prompt_record import Hit
from llamamem.records.tokens import count_tokens
from llamamem.session import Session
from llamamem.transcripts.conversations import Conversation
from llamamem.transcripts.input_files import PathLike
from llamamem.transcripts.run_report import ReadOptions, Report
from llamamem.transcripts.tool_playback import Tape, stand_ins
from llamamem.transcripts.transcript_reader import TranscriptReader

# How many conversations are read ahead, in search of other users' to run meanwhile.
READ_AHEAD = 128
# A wrong key or model name would fail every other turn too.
FATAL_STATUSES = (401, 403, 404)


@dataclass
class RerunTurn:
    """One recorded user message, with the reply then and now."""

    place: str
    user_id: str
    session_id: str | None
    turn: int
    question: str
    recorded_reply: str | None
    recorded_tools: list[str]
    new_reply: str | None = None
    new_tools: list[Json] = field(default_factory=list)
    # Stand-ins that had no result for the arguments they were called with.
    inexact_tools: list[str] = field(default_factory=list)
    recalled: tuple[Hit, ...] = ()
    # Of the turn's last prompt, by part, and of the reply.
    tokens: dict[str, int] = field(default_factory=dict)
    latency_seconds: float = 0
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass
class RerunReport(Report):
    """What a rerun read, and how the new replies compare with the recorded ones."""

    turns: int = 0
    failed: int = 0
    # The rest is about the turns that got a reply.
    same_reply: int = 0
    same_tools: int = 0
    with_recall: int = 0
    mean_prompt_tokens: float | None = None
    median_latency_seconds: float | None = None
    max_latency_seconds: float | None = None

    def figures(self) -> dict[str, float | None]:
        """The rows of a summary table."""
        return {
            "turns": self.turns,
            "failed": self.failed,
            "same reply as recorded": self.same_reply,
            "same tools as recorded": self.same_tools,
            "with something recalled": self.with_recall,
            "mean prompt tokens": self.mean_prompt_tokens,
            "median latency (s)": self.median_latency_seconds,
            "longest latency (s)": self.max_latency_seconds,
        }


def rerun(
    config: ConfigSource,
    *paths: PathLike,
    on_turn: Callable[[RerunTurn], object] = lambda turn: None,
    concurrency: int = 4,
    llm: LLM | None = None,
    embed_model: BaseEmbedding | None = None,
    tools: Sequence[ToolLike] = (),
    real_tools: bool = False,
    **options: Unpack[ReadOptions],
) -> RerunReport:
    """Ask the agent each recorded question again, and store nothing.

    `on_turn` gets each turn, in the input's order. `tools` run only with `real_tools`.
    """
    if not 1 <= concurrency <= READ_AHEAD:
        raise InputError(f"--concurrency is between 1 and {READ_AHEAD}")
    if real_tools and not tools:
        raise InputError("--real-tools needs --tools")
    scratch = load_config(config).with_changes(
        store={"type": "simple", "url": None, "ttl": None}, recall={"path": None, "url": None}
    )
    options["timezone"] = options.get("timezone") or scratch.timezone
    report, tapes = RerunReport(), dict[str, Tape]()
    with TranscriptReader(paths, options) as reader:
        if not real_tools:
            played = stand_ins(tools, reader.conversations(Report(), quietly=True), tapes)
            # The agent's own search reads only the scratch store, and is part of what is tested.
            searches = scratch.recall.enabled and scratch.recall.search_tool
            tools = [it for it in played if not searches or it.metadata.name != "search_memory"]
        with create_engine(scratch, llm=llm, embed_model=embed_model, tools=tools) as engine:
            engine.llm  # noqa: B018  Raises if no model is set.
            with _Lanes(engine, tapes, concurrency) as lanes:
                _summarise(lanes.run(reader.conversations(report)), on_turn, report)
    return report


def _summarise(
    turns: Iterable[RerunTurn], on_turn: Callable[[RerunTurn], object], report: RerunReport
) -> None:
    tokens, seconds = array("q"), array("d")
    for turn in turns:
        on_turn(turn)
        report.turns += 1
        if turn.error:
            report.failed += 1
            report.problem(f"{turn.place}, turn {turn.turn}", turn.error)
            continue
        report.same_reply += turn.new_reply == turn.recorded_reply
        report.same_tools += [call["name"] for call in turn.new_tools] == turn.recorded_tools
        report.with_recall += bool(turn.recalled)
        tokens.append(sum(turn.tokens.values()) - turn.tokens["reply"])
        seconds.append(turn.latency_seconds)
    if tokens:
        report.mean_prompt_tokens = round(fmean(tokens), 1)
        report.median_latency_seconds, report.max_latency_seconds = (
            round(median(seconds), 4),
            max(seconds),
        )


class _Lanes(ThreadPoolExecutor):
    """Users run side by side. One user's conversations run in order, as each recalls the last."""

    def __init__(self, engine: Engine, tapes: dict[str, Tape], concurrency: int) -> None:
        super().__init__(READ_AHEAD, "llamamem rerun")
        self._engine, self._tapes, self._slots = engine, tapes, threading.Semaphore(concurrency)
        self._is_stopped = False

    def __exit__(self, *_: object) -> None:
        self._is_stopped = True
        self.shutdown(cancel_futures=True)

    def run(self, conversations: Iterable[Conversation]) -> Iterator[RerunTurn]:
        running: deque[tuple[str, Future[list[RerunTurn]]]] = deque()
        for number, conversation in enumerate(conversations):
            earlier = [future for user_id, future in running if user_id == conversation.user_id]
            future = self.submit(self._converse, conversation, str(number), earlier[-1:])
            running.append((conversation.user_id, future))
            while running and (len(running) == READ_AHEAD or running[0][1].done()):
                yield from running.popleft()[1].result()
        for _, future in running:
            yield from future.result()

    def _converse(
        self, conversation: Conversation, session_id: str, earlier: list[Future[list[RerunTurn]]]
    ) -> list[RerunTurn]:
        for future in earlier:
            future.result()
        session, results = self._engine.session(conversation.user_id, session_id), list[RerunTurn]()
        turns = split_turns([entry.message for entry in conversation.entries])
        with self._slots:
            warnings = [] if self._is_stopped else self._catch_up(session.owner)
            tape = self._tapes[session_id] = Tape(turns)
            for index, turn in enumerate(turns):
                if self._is_stopped:
                    break
                if turn[0].role == "user":
                    tape.cue(index)
                    results.append(result := _recorded(conversation, len(results) + 1, turn))
                    _ask(session, turn[0], result)
                    result.inexact_tools, result.warnings = tape.inexact, warnings + result.warnings
                if turn[0].role != "user" or results[-1].error:  # The next question follows on it.
                    self._engine.add(turn, session.user_id, session_id)
            del self._tapes[session_id]
        return results

    def _catch_up(self, user_id: str) -> list[str]:
        """Finish the summaries and facts that the time between conversations would have given."""
        try:
            self._engine.distiller.flush(owner=self._engine.owner(user_id))
        except ModelError as error:
            return [error.summary]
        return []


def _recorded(conversation: Conversation, number: int, turn: Sequence[Message]) -> RerunTurn:
    replies = [message.text for message in turn if message.role == "assistant" and message.text]
    return RerunTurn(
        conversation.place,
        conversation.user_id,
        conversation.session_id,
        number,
        question=turn[0].text,
        recorded_reply="\n\n".join(replies) or None,
        recorded_tools=[call["tool_name"] for message in turn for call in message.tool_calls],
    )


def _ask(session: Session, question: Message, result: RerunTurn) -> None:
    start = time.perf_counter()
    try:
        reply = session.chat(to_chat_message(question), turn_id=question.id)
    except ModelError as error:
        if error.status in FATAL_STATUSES:
            raise
        result.error = str(error)
        if any(message.turn_id == question.id for message in session.messages()):
            session.rewind()  # Its tool steps were stored, and the recorded turn takes their place.
        return
    finally:
        result.latency_seconds = round(time.perf_counter() - start, 4)
    result.new_reply, result.warnings = reply.response, list(reply.warnings)
    result.new_tools = [
        {"name": it.tool_name, "arguments": it.raw_input.get("kwargs", {}), "result": it.content}
        for it in reply.sources
    ]
    result.recalled = reply.explanation.recalled.hits
    result.tokens = {**reply.explanation.tokens, "reply": count_tokens(reply.response)}

"""Chooses what a forgetting takes: the matches, the rest of their turns, and what repeats them."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from llamamem.privacy.subject import Echoes, Fit, Subject, Terms
from llamamem.records.derived import Fact
from llamamem.records.message import Message, parsed_arguments, split_turns


@dataclass(frozen=True, kw_only=True)
class ForgetRequest:
    """What is to be forgotten."""

    subject: Subject | None
    # Of messages and facts.
    ids: Collection[str]
    # What a search for the subject found: each passage's source id, text and relevance.
    found: Sequence[tuple[str, str, float]] = ()
    is_calibrated: bool = False
    # The terms of each text that was looked at, which a second try need not work out again.
    known_terms: dict[str, Terms] = field(default_factory=dict)

    def terms(self, text: str) -> Terms:
        """The terms of `text`."""
        if text not in self.known_terms:
            self.known_terms[text] = Terms.of(text)
        return self.known_terms[text]


class Selection:
    """The ids of the messages and facts that go. A fork's copies have the same ids."""

    def __init__(
        self, request: ForgetRequest, sessions: Sequence[Sequence[Message]], facts: Sequence[Fact]
    ) -> None:
        """Each of `sessions` has its turns in one piece."""
        self._request = request
        self._turns = [turn for history in sessions for turn in split_turns(history)]
        messages = {it.id: it for turn in self._turns for it in turn}
        texts = {it.id: all_text(it) for it in messages.values()}
        texts |= {fact.id: fact.statement for fact in facts}
        self.unknown_ids = tuple(it for it in request.ids if it not in texts)

        chosen = self._matches(texts)
        chosen |= {it.message_id for it in facts if it.id in chosen and it.message_id in messages}
        self.ids, self._echoes = self._with_their_turns(chosen), Echoes((), ())
        if not chosen:
            return

        # Only an answer that came later can have learnt from what is forgotten.
        records: list[Message | Fact] = [*messages.values(), *facts]
        first = min(it.timestamp for it in records if it.id in chosen)
        answers = [it for it in messages.values() if it.role in ("assistant", "tool")]
        suspects = {it.id for it in answers if it.timestamp >= first}
        known = [request.terms(texts[it]) for it in messages.keys() - suspects - self.ids]
        self._echoes = Echoes([texts[it] for it in chosen], known)
        repeats = {it for it in suspects if self.touches(texts[it])}
        self.ids = self._with_their_turns(chosen | repeats)
        read = [fact for fact in facts if fact.message_id]
        self.ids |= {
            it.id for it in read if it.message_id in self.ids or self.touches(it.statement)
        }

    def touches(self, text: str) -> bool:
        """Whether `text` names the subject, or repeats what is forgotten."""
        terms, subject = self._request.terms(text), self._request.subject
        return self._echoes.are_in(terms) or bool(subject and subject.is_named_in(text, terms))

    def _matches(self, texts: Mapping[str, str]) -> set[str]:
        request, subject = self._request, self._request.subject
        by_fit: dict[Fit, set[str]] = {fit: set() for fit in Fit}
        if subject:
            by_fit[Fit.GOOD] = {
                it for it, text in texts.items() if subject.is_named_in(text, request.terms(text))
            }
            for source_id, text, relevance in request.found:
                if source_id in texts:
                    fit = subject.fit(request.terms(text), relevance, request.is_calibrated)
                    by_fit[fit].add(source_id)
        found = by_fit[Fit.GOOD] and by_fit[Fit.GOOD] | by_fit[Fit.FAIR]
        return found | (texts.keys() & request.ids)

    def _with_their_turns(self, chosen: set[str]) -> set[str]:
        """A question takes its whole turn along, and a call or result its whole tool step."""
        ids = set(chosen)
        for turn in self._turns:
            if turn[0].role == "user" and turn[0].id in chosen:
                ids.update(message.id for message in turn)
            elif any(message.id in chosen for message in turn):
                ids.update(*[step for step in _tool_steps(turn) if step & chosen])
        return ids


def all_text(message: Message) -> str:
    """All the words that a message holds, as they were said."""
    thoughts = [it.get("content") for it in message.blocks if it["block_type"] == "thinking"]
    thoughts.append(message.additional_kwargs.get("reasoning_content"))
    arguments = [parsed_arguments(it) or it.get("tool_kwargs") for it in message.tool_calls]
    values = [*thoughts, *arguments, message.metadata]
    return "\n".join([message.text_with_files, *values_in(values)]).strip()


def values_in(value: object) -> Iterator[str]:
    """Each string and number in some JSON data. Keys are a program's words, and are left out."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from values_in(part)
    elif value is not None and not isinstance(value, bool):
        yield value if isinstance(value, str) else json.dumps(value)


def _tool_steps(turn: Sequence[Message]) -> Collection[set[str]]:
    """For each message that calls tools: its id, and those of all its results."""
    steps: dict[str | None, set[str]] = {}
    for message in turn:
        if message.tool_calls:
            step = {message.id}
            steps |= {message.id: step} | {
                it.get("tool_call_id"): step for it in message.tool_calls
            }
        elif message.role == "tool" and message.tool_call_id in steps:
            steps[message.tool_call_id].add(message.id)
    return steps.values()

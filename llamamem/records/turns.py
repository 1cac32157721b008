"""Turns: a user message and all that answers it, whatever was stored in between.

A session's list is only appended to. A message belongs to the turn that stands last, unless it
names another in `turn`. That turn then moves to the end, or with `in_place` stays where it is.
"""

from collections.abc import Sequence
from itertools import chain

from llamamem.records.message import Message


class TurnOrder[T]:
    """Sorts items into turns, given the stored message that each stands for."""

    def __init__(self) -> None:
        self._turns: dict[int, list[T]] = {0: []}  # The first holds what precedes any question.
        self._numbers: dict[str, int] = {}
        self._last = 0

    def add(self, message: Message, item: T) -> None:
        """Add the next stored message. One whose question was never added is left out."""
        if message.role == "user":
            self._last = self._numbers[message.id] = len(self._turns)
            self._turns[self._last] = [item]
        elif message.turn is None:
            self._turns[self._last].append(item)
        elif (number := self._numbers.get(message.turn)) is not None:
            self._turns[number].append(item)
            if not message.in_place:
                self._turns[number], self._last = self._turns.pop(number), number

    def turn(self, question_id: str) -> list[T]:
        """The items of one turn. Empty if there is no such question."""
        return self._turns[self._numbers[question_id]] if question_id in self._numbers else []

    def flat(self) -> list[T]:
        """All the items, turn by turn."""
        return list(chain.from_iterable(self._turns.values()))


def in_turn_order(stored: Sequence[Message]) -> Sequence[Message]:
    """Stored messages with each turn in one piece."""
    if not any(message.turn for message in stored):
        return stored
    order: TurnOrder[Message] = TurnOrder()
    for message in stored:
        order.add(message, message)
    return order.flat()


def last_question_id(stored: Sequence[Message]) -> str | None:
    """Of the turn that stands last."""
    for message in reversed(stored):
        if message.role == "user":
            return message.id
        if message.turn and not message.in_place:
            return message.turn
    return None

"""Where each message and turn of a session is, so that finding one does not read them all."""

import threading

from llamamem.records.message import Message
from llamamem.records.turns import TurnOrder
from llamamem.stores.contract import ABSENT, Version


class Outline:
    """Positions by id, with no text. Hold `lock` to use it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        """Start again, after the session was rewritten."""
        self.version = ABSENT
        # The question's id, for each `turn_id`.
        self.questions: dict[str, str] = {}
        self._order: TurnOrder[tuple[str, int]] = TurnOrder()
        # The positions in reading order, and each id's index in them. A moved turn outdates both.
        self._positions: list[int] | None = []
        self._ranks: dict[str, int] = {}

    def extend(self, version: Version, new: list[Message]) -> None:
        """Add the messages that brought the session to `version`."""
        for position, message in enumerate(new, self.version.length):
            self._order.add(message, (message.id, position))
            if message.turn_id:
                self.questions.setdefault(message.turn_id, message.id)
            if message.turn:
                self._positions = None
            elif self._positions is not None:
                self._ranks[message.id] = len(self._positions)
                self._positions.append(position)
        self.version = version

    def turn(self, question_id: str) -> list[int]:
        """The positions of one turn's messages."""
        return [position for _, position in self._order.turn(question_id)]

    def before(self, message_id: str, limit: int | None) -> list[int] | None:
        """The positions of the last `limit` messages before this one. None if it is unknown."""
        if self._positions is None:
            flat = self._order.flat()
            self._positions = [position for _, position in flat]
            self._ranks = {id_: rank for rank, (id_, _) in enumerate(flat)}
        if (rank := self._ranks.get(message_id)) is None:
            return None
        return self._positions[0 if limit is None else max(rank - limit, 0) : rank]

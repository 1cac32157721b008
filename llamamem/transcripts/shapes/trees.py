"""Conversations that branch where a question was edited or a reply was made again.

One rule serves every format: keep the branch that the file marks as current, or else the one
that ends in the newest message. Only the links give the order, since replies can predate their
parents.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from llamamem.errors import InputError
from llamamem.transcripts.field_names import to_id
from llamamem.transcripts.recorded import FileContext, Placed

# What Claude and LibreChat give as the parent of a first message.
_NO_PARENT = re.compile(r"[0-]+|0{8}-0000-4000-8000-0{12}")
# As a node's parent: the node before it in the list.
PREVIOUS = object()


class TreeNode(NamedTuple):
    """A message with its links. `message` is None for a node that only holds the tree together."""

    place: str
    message: Any
    id: object
    parent: object
    time: object = None


def linked(messages: Placed, *, id: str, parent: str, time: str) -> list[TreeNode]:
    """Nodes for messages that hold their own links, under these keys."""
    return [
        TreeNode(place, it, it.get(id), it.get(parent, PREVIOUS), it.get(time))
        if isinstance(it, dict)
        else TreeNode(place, it, None, PREVIOUS)
        for place, it in messages
    ]


def visible_branch(nodes: Sequence[TreeNode], current: object, context: FileContext) -> Placed:
    """The messages from the root to `current`, or else to the newest leaf."""
    positions = {to_id(node.id): index for index, node in enumerate(nodes) if to_id(node.id)}
    if not any(to_id(node.parent) in positions for node in nodes):  # Then it is a list.
        return [(node.place, node.message) for node in nodes if node.message is not None]
    parents = [_parent(index, nodes, positions, context) for index in range(len(nodes))]
    at = positions.get(to_id(current))
    at = _newest_leaf(nodes, parents, context) if at is None else at
    branch: dict[int, TreeNode] = {}
    while at is not None:
        if at in branch:
            raise InputError(f"the node {str(nodes[at].id)[:40]!r} is its own ancestor")
        branch[at], at = nodes[at], parents[at]
    kept = [(it.place, it.message) for it in reversed(branch.values()) if it.message is not None]
    if others := sum(node.message is not None for node in nodes) - len(kept):
        context.report.skipped["message on another branch"] += others
    return kept


def _parent(
    index: int, nodes: Sequence[TreeNode], positions: dict[str | None, int], context: FileContext
) -> int | None:
    node = nodes[index]
    if node.parent is not PREVIOUS:
        parent = to_id(node.parent)
        if parent in positions:
            return positions[parent]
        if parent is None or parent == to_id(nodes[0].parent) or _NO_PARENT.fullmatch(parent):
            return None
        context.report.note(node.place, "its parent is missing, so it follows the message above")
    return index - 1 if index else None


def _newest_leaf(nodes: Sequence[TreeNode], parents: list[int | None], context: FileContext) -> int:
    """By time, and among equal times or without them, by position."""
    leaves = sorted(set(range(len(nodes))) - set(parents)) or [len(nodes) - 1]
    timed = [(time, leaf) for leaf in leaves if (time := context.clock.peek(nodes[leaf].time))]
    return max(timed)[1] if len(timed) == len(leaves) else leaves[-1]

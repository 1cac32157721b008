"""A tool with which the agent searches its own user's memory."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from llamamem.recall.service import Recall

if TYPE_CHECKING:
    from llamamem.session import Session

HITS = 8


def search_tool(recall: Recall) -> Callable[..., str]:
    def search_memory(query: str, session: "Session") -> str:  # noqa: UP037
        """Search all earlier conversations with this user. Use the words they would have used."""
        found = [
            {"date": f"{hit.timestamp:%Y-%m-%d}", "from": hit.speaker or hit.kind, "text": hit.text}
            for hit in sorted(
                recall.search(query, session.user_id, HITS), key=lambda h: h.timestamp
            )
        ]
        return json.dumps(found, ensure_ascii=False) if found else "Nothing was found."

    return search_memory

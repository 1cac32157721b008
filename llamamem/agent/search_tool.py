"""A tool with which the agent searches its own user's memory."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from llamamem.agent.marks import tool
from llamamem.recall.service import Recall
from llamamem.records.prompt_record import Hit
from llamamem.records.turns import last_question_id

if TYPE_CHECKING:
    from llamamem.session import Session

HITS = 8
RECENT_MESSAGES = 100


def search_tool(recall: Recall) -> Callable[..., str]:
    """The tool that `recall.search_tool` switches on."""

    @tool(repeatable=True)
    def search_memory(query: str, session: Session) -> str:
        """Search all earlier conversations with this user. Use the words they would have used."""
        asking = last_question_id(session.messages(RECENT_MESSAGES))
        hits = [
            it for it in recall.search(query, session.owner, HITS + 1) if it.source_id != asking
        ]
        found = [_described(hit) for hit in sorted(hits[:HITS], key=lambda hit: hit.timestamp)]
        return json.dumps(found, ensure_ascii=False) if found else "Nothing was found."

    return search_memory


def _described(hit: Hit) -> dict[str, object]:
    entry = {"date": f"{hit.timestamp:%Y-%m-%d}", "from": hit.speaker or hit.kind, "text": hit.text}
    return {**entry, "outdated": True} if hit.outdated else {**entry}

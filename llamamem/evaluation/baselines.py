"""Plain ways to fill the same budget. They pay for the same labels and dates."""

from datetime import datetime

import numpy as np

from llamamem.recall.ranking.packing import Choice, pack
from llamamem.recall.ranking.question import read_question
from llamamem.recall.ranking.source import Source
from llamamem.records.prompt_record import Recalled

DENSE, NEWEST = "dense", "newest"


def baselines(question: str, now: datetime, budget: int, source: Source) -> dict[str, Recalled]:
    """What embedding search alone, and the newest messages, put in a prompt."""
    table = source.table
    orders = {NEWEST: np.argsort(table.columns["time"], kind="stable")[::-1]}
    if source.search:
        # Speakers' names are not indexed, so a fair search leaves them out.
        cosines, _ = source.search(read_question(question, table, now).text, None)
        orders = {DENSE: np.argsort(-cosines)[: np.count_nonzero(~np.isnan(cosines))]} | orders
    return {
        system: pack(
            [source], [Choice(0, row) for row in rows[:budget].tolist()], budget, now, alone=True
        )
        for system, rows in orders.items()
    }

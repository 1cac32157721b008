"""A tool with which the agent has something of its own user's forgotten, once that is approved."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from llamamem.agent.marks import CallId, tool
from llamamem.privacy.forgetter import Forgetter
from llamamem.records.calls import calls_with_results
from llamamem.records.message import split_turns

if TYPE_CHECKING:
    from llamamem.session import Session

ACTOR = "forget_memory"


def forget_tool(forgetter: Forgetter) -> Callable[..., str]:
    """The tool that `privacy.forget_tool` switches on."""

    @tool(approval=True)
    def forget_memory(about: str, session: Session, key: CallId) -> str:
        """Permanently forget what this user said about one subject, when they ask you to.

        Name the subject in a few of the user's own words, such as "my divorce".
        """
        asking = next(
            turn
            for turn in reversed(split_turns(session.messages()))
            if key in [call.key for call, _ in calls_with_results(turn)]
        )
        receipt = forgetter.forget(session.owner, about, actor=ACTOR, asking=asking)
        if not receipt.matches:
            return "Nothing was found on that subject, so nothing was removed. Tell the user."
        return (
            f"Forgotten: {receipt.messages} messages and {receipt.facts} facts. The words of this "
            "request were removed too. Tell the user that it is done."
        )

    return forget_memory

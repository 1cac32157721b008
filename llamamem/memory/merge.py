"""Lines a history that a caller hands back up with the stored one, so that neither loses a turn."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import chain

from llamamem.errors import InputError
from llamamem.memory.repair import CUT_NOTE, EMPTY_QUESTION, OUR_CALL_PREFIX, is_filler
from llamamem.memory.shorten import SHORTENED_NOTE
from llamamem.models.attachments import without_marks
from llamamem.records.markup import defuse, without_sections
from llamamem.records.message import Message, split_turns, text_block, with_blocks
from llamamem.repository.fence import Fence
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog

# A question or a reply, with the tool steps that follow it.
Unit = list[Message]
# The question, and the reply if this is one: "OK." to one question is not "OK." to another.
UnitKey = tuple[str, str | None]


def store_history(
    log: SessionLog, given: Sequence[Message], *, may_replace: bool, fence: Fence | None = None
) -> None:
    """Store what `merge` makes of the session and `given`."""
    own = [kept for message in given if (kept := _without_additions(message))]
    *earlier, newest = split_turns(own) or [[]]
    if any(map(_is_shortened, chain.from_iterable(earlier))):
        # Such a turn came from a prompt, so it is stored, and the history is no replacement.
        whole = [turn for turn in earlier if not any(map(_is_shortened, turn))]
        own, may_replace = [*chain.from_iterable(whole), *newest], False

    def attempt() -> None:
        stored = log.read()
        said = log.repository.redactor.like(stored.messages, own)
        log.set_history(stored, merge(stored.history, said, may_replace) if given else [], fence)

    until_committed(attempt)


def merge(stored: Sequence[Message], given: Sequence[Message], may_replace: bool) -> list[Message]:
    """`stored`, with what only `given` has. `given` may be a window, stale, or longer.

    With `may_replace`, edits apply, and an unrelated history wins. A difference that could be an
    edit or could be a stale history is refused, since either guess might be wrong.
    """
    if not stored:
        return list(given)
    (lead, known), (_, said) = _units(stored), _units(given)
    known_texts = [_text(unit) for unit in known]
    said_texts = [_unshortened(_text(unit), known_texts) for unit in said]
    known_keys, said_keys = _keys(known, known_texts), _keys(said, said_texts)
    changes = _changes(known_keys, said_keys)
    if may_replace and said and not any(tag == "equal" for tag, *_ in changes):
        return list(given)
    call_ids = {call_id for message in stored for call_id in _call_ids(message)}
    units: list[Unit] = []
    for index, (tag, known_from, known_to, said_from, said_to) in enumerate(changes):
        old, new = known[known_from:known_to], said[said_from:said_to]
        is_first, is_last = index == 0 and len(changes) > 1, index == len(changes) - 1
        if tag == "equal":
            steps = [step for step in new[-1][1:] if _is_new_step(step, call_ids)]
            units += [*old, steps]
        elif not (may_replace and old and said):
            units += new + old if is_first else old + new
        elif is_first:
            units += _edited_start(old, new)
        elif is_last:
            units += _edited_end(old, new)
        elif new or not (_is_question(old[0]) and _is_question(known[known_to])):
            units += _applied(old, new)
        elif any(map(_is_question, said[:said_from])):
            raise _ambiguous("whole turns are missing from its middle")
        else:  # A greeting, and then a window.
            units += old
    return [*lead, *chain.from_iterable(units)]


def _edited_start(old: list[Unit], new: list[Unit]) -> list[Unit]:
    """`old` may only have left the window, with `new` put in front, such as a greeting."""
    if not new or not (len(old) == len(new) or _is_same_reply(old[-1], new[-1])):
        return new + old
    first = max(len(old) - len(new), 0)
    if first and not _is_question(new[0]) and _is_question(old[first - 1]):
        first -= 1  # The reply has lost its question.
    return old[:first] + _applied(old[first:], new)


def _edited_end(old: list[Unit], new: list[Unit]) -> list[Unit]:
    """`old` may have been stored after the history was read."""
    if new and not _is_question(new[0]):
        stop = next((i for i in range(1, len(old)) if _is_question(old[i])), len(old))
        return _applied(old[:stop], new[:1]) + old[stop:] + new[1:]
    if not _is_question(old[0]):
        raise _ambiguous("it lacks the reply to its last question")
    is_unanswered = len(old) == 1
    if len(old) == len(new) and (is_unanswered or _is_same_reply(old[-1], new[-1])):
        raise _ambiguous("only its last question differs")
    return old + new


def _applied(old: list[Unit], new: list[Unit]) -> list[Unit]:
    """`new`, but with the stored records of what it left unchanged."""
    unchanged = {(unit[0].role, _text(unit)): unit for unit in old}
    return [unchanged.pop((unit[0].role, _text(unit)), unit) for unit in new]


def _ambiguous(difference: str) -> InputError:
    return InputError(
        f"the history differs from the stored one: {difference}. That could be an edit, or a "
        "history that is out of date, so nothing was changed. Read it again; to remove messages, "
        "use `session.rewind` or `engine.forget`"
    )


def _is_question(unit: Unit) -> bool:
    return unit[0].role == "user"


def _is_same_reply(first: Unit, second: Unit) -> bool:
    return not (_is_question(first) or _is_question(second)) and _text(first) == _text(second)


def _changes(known: list[UnitKey], said: list[UnitKey]) -> list[tuple[str, int, int, int, int]]:
    """difflib's opcodes. The two usual cases come first, since it is slow on repeated turns."""
    count, size = len(said), len(known)
    if said and known[-count:] == said:
        return [("delete", 0, size - count, 0, 0), ("equal", size - count, size, 0, count)]
    if known and said[:size] == known:
        return [("equal", 0, size, 0, size), ("insert", size, size, size, count)]
    return list(SequenceMatcher(None, known, said, autojunk=False).get_opcodes())


def _units(messages: Sequence[Message]) -> tuple[Unit, list[Unit]]:
    """What comes before anybody speaks, and the units after it."""
    units: list[Unit] = [[]]
    for message in messages:
        is_answer = message.role == "assistant" and message.text.strip() and not message.tool_calls
        if is_answer or message.role == "user":
            units.append([])
        units[-1].append(message)
    return units[0], units[1:]


def _text(unit: Unit) -> str:
    """The same for a stored message and for its copy in a prompt."""
    return without_marks(defuse(unit[0].text)).removesuffix(CUT_NOTE).strip() or EMPTY_QUESTION


def _keys(units: Sequence[Unit], texts: Sequence[str]) -> list[UnitKey]:
    keys: list[UnitKey] = []
    question = ""
    for unit, text in zip(units, texts, strict=True):
        if _is_question(unit):
            question = text
        keys.append((question, None if _is_question(unit) else text))
    return keys


def _is_shortened(message: Message) -> bool:
    is_spoken = message.role != "tool" and not message.tool_calls
    return is_spoken and SHORTENED_NOTE.lstrip() in message.text


def _unshortened(text: str, known: Sequence[str]) -> str:
    """The newest stored text of which a prompt may have made this one."""
    start, is_shortened, _ = text.partition(SHORTENED_NOTE.lstrip())
    if not is_shortened or text in known:
        return text
    whole = (it for it in reversed(known) if it.startswith(start.rstrip()) and it != start.rstrip())
    return next(whole, text)


def _call_ids(message: Message) -> list[str]:
    ids = [message.tool_call_id, *(call.get("tool_call_id") for call in message.tool_calls)]
    return [call_id for call_id in ids if call_id]


def _is_new_step(message: Message, stored_ids: set[str]) -> bool:
    ids = _call_ids(message)
    return bool(ids) and not any(it in stored_ids or it.startswith(OUR_CALL_PREFIX) for it in ids)


def _without_additions(message: Message) -> Message | None:
    """The message without the summary, state and recalled text that a prompt gave it.

    None if the prompt added all of it.
    """
    text = message.blocks[0].get("text") if message.role == "user" and message.blocks else None
    if text is not None and (own := without_sections(text)) != text:
        if not (blocks := ([text_block(own)] if own else []) + message.blocks[1:]):
            return None
        message = with_blocks(message, blocks)
    return None if is_filler(message) else message

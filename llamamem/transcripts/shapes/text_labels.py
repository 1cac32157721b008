"""Which lines of a text transcript start a message, and which only look as if they did."""

import difflib
from bisect import bisect
from collections import Counter
from collections.abc import Iterator

from llamamem.errors import InputError
from llamamem.transcripts.field_names import simplify
from llamamem.transcripts.recorded import FileContext
from llamamem.transcripts.shapes.text_lines import DATE, TextLine, time_on_line
from llamamem.transcripts.speaker_roles import quoted, role_hint

SIDES = ("user", "assistant")
# These also start ordinary lines, as in "Model: T480". They label a side only if no other does.
DOUBTFUL = {"model", "llm", "client", "member", "patient", "student", "guest", "staff", "me"}
DOUBTFUL |= {"you", "q", "a", "question", "answer", "inbound", "outbound", "incoming", "outgoing"}
DOUBTFUL |= {"prompt", "query", "input", "response", "reply", "output", "cursor", "perplexity"}


class TextLabels:
    """Decides which lines of one file start a message, and reports the close calls."""

    def __init__(self, lines: list[TextLine], context: FileContext) -> None:
        self._context, self._roles = context, context.roles
        fenced = _fenced(lines)
        self._all = {
            index: it for index, it in enumerate(lines) if it.speaker and not time_on_line(it.text)
        }
        free = {index: it for index, it in self._all.items() if index not in fenced}
        free = self._without_unstamped(free)
        known = [it for it in free.values() if self._side(it)]
        self._styles = self._choose_styles(known)
        known = [it for it in known if it.style in self._styles or self._is_given(it)]
        self._speakers = self._choose_speakers(known)
        self.starts = dict(self._sure(free))
        self._add_stamped(lines)
        self._add_likely(free)

    def check(self, spoken: list[str]) -> None:
        """Refuse or note what looks like a speaker, but was read as part of a message."""
        first = min(self.starts, default=-1)
        unused = [
            label
            for index, label in self._all.items()
            if index > first and index not in self.starts and not label.indent
            if self._roles.given.get(simplify(label.speaker), True)
        ]
        strangers = [it for it in unused if not self._roles.find(it.speaker) and self._fits(it)]
        counts, sides = Counter(it.speaker for it in strangers), list(map(self._roles.find, spoken))
        if counts and sides != ["user"] and not set(sides) >= set(SIDES):
            ((speaker, _),) = counts.most_common(1)
            raise InputError(
                f"only one side speaks; if {speaker!r} is the other, {role_hint(speaker)}"
            )
        if not self.starts and not spoken:
            raise InputError("no line starts with a speaker; name them, as in --role Dana=user")
        suspects = [it for it in strangers if counts[it.speaker] > 1 or self._has_title(it)]
        suspects += [it for it in unused if simplify(it.speaker) in self._speakers and it.style]
        suspects += [
            it for it in unused if self._fits(it) and self._roles.find(it.speaker) == "tool"
        ]
        suspects += self._between_one_side(strangers)
        for speaker in list(dict.fromkeys(it.speaker for it in suspects))[:5]:
            self._context.note_once(
                f"lines that start with {speaker!r} continue the message above; "
                f"if that is a speaker, {role_hint(speaker)}"
            )
        for side in SIDES:
            names = {simplify(it): it for it in spoken if self._roles.find(it) == side}
            usual = [it for name, it in names.items() if name not in self._roles.given]
            if len(usual) > 1:
                self._context.note_once(
                    f"both {usual[0]!r} and {usual[1]!r} were read as the {side}; if the second "
                    f"is part of a message, pass --role {quoted(f'{usual[1]}=')}"
                )

    def _side(self, label: TextLine) -> str | None:
        role = self._roles.find(label.speaker)
        return role if role in SIDES else None

    def _is_given(self, label: TextLine) -> bool:
        return bool(self._roles.given.get(simplify(label.speaker)) and label.style)

    def _fits(self, label: TextLine) -> bool:
        """Whether it is written like the speakers' labels. A word alone on its line says little."""
        return label.style in (self._styles or {":"}) and label.style != ""

    def _has_title(self, label: TextLine) -> bool:
        title = simplify(label.speaker.partition(" ")[0])  # As in "Agent Smith".
        return self._roles.find(title) in SIDES and title not in DOUBTFUL

    def _without_unstamped(self, labels: dict[int, TextLine]) -> dict[int, TextLine]:
        """In a phone's export every message has a time, so a label without one is text."""
        stamped = {index: it for index, it in labels.items() if it.stamp}
        others = sum(bool(self._side(it)) for it in labels.values() if not it.stamp)
        has_two_speakers = len({it.speaker for it in stamped.values()}) > 1
        return stamped if has_two_speakers and 2 * others < len(stamped) else labels

    def _choose_styles(self, known: list[TextLine]) -> set[str]:
        """The first style in which both sides speak, or else the first style of each side."""
        by_style: dict[str, list[TextLine]] = {}
        for label in known:
            by_style.setdefault(label.style, []).append(label)

        def is_title_block(labels: list[TextLine]) -> bool:  # As in "User: Ann", "Model: gpt-4o".
            is_brief = len(labels) == 2 and all(it.rest.strip() for it in labels)
            return is_brief and any(simplify(it.speaker) in DOUBTFUL for it in labels)

        shared = [it for it in by_style.values() if len(set(map(self._side, it))) == len(SIDES)]
        if shared:
            return {min(shared, key=is_title_block)[0].style}
        return set({self._side(it): it.style for it in reversed(known) if it.style}.values())

    def _choose_speakers(self, known: list[TextLine]) -> set[str]:
        counts = Counter(simplify(label.speaker) for label in known)
        speakers = {name for name, role in self._roles.given.items() if role}
        for side in SIDES:
            found = [name for name, _ in counts.most_common() if self._roles.find(name) == side]
            sure = [name for name in found if name not in DOUBTFUL or name in speakers]
            speakers.update(sure or found[:1])
        return speakers

    def _sure(self, labels: dict[int, TextLine]) -> Iterator[tuple[int, TextLine]]:
        # A label that is set in further than each speaker's own is quoted text.
        margins: dict[str, int] = {}
        stamped = Counter[str]()
        for label in labels.values():
            stamped[simplify(label.speaker)] += 1 if label.stamp else -1
        for index, label in labels.items():
            speaker = simplify(label.speaker)
            if speaker not in self._speakers and (speaker != "system" or margins):
                continue
            if label.style not in self._styles and not self._is_given(label):
                continue
            if stamped[speaker] > 0 and not label.stamp:
                continue
            if len(margins) < 2 or label.indent <= max(margins.values()) + 1:
                margins.setdefault(speaker, label.indent)
                yield index, label

    def _add_stamped(self, lines: list[TextLine]) -> None:
        """A line with a time like the speakers' starts a message too, or is a notice."""
        first = next((it for it in lines if it.stamp and it.speaker and DATE.search(it.time)), None)
        models = self.starts.values() or filter(None, [first])
        stamps = {label.stamp for label in models} - {""}
        for index, line in enumerate(lines):
            if line.stamp in stamps and index not in self.starts and not time_on_line(line.text):
                is_named = line.style.endswith(":")
                self.starts[index] = line if is_named else line._replace(speaker="")

    def _add_likely(self, labels: dict[int, TextLine]) -> None:
        """A misspelt or restyled label starts a message where the other side would speak twice."""
        names = {simplify(it.speaker): it.speaker for it in self.starts.values() if self._side(it)}
        names = {side: side for side in SIDES} | names
        meant: dict[int, TextLine] = {}
        for index, label in labels.items():
            name = simplify(label.speaker)
            if index in self.starts or label.indent or name in self._roles.given:
                continue
            if name in self._speakers and label.style:
                meant[index] = label
            elif self._fits(label) and not self._roles.find(name.removesuffix("s")):
                for near in difflib.get_close_matches(name, names, n=1, cutoff=0.75):
                    meant[index] = label._replace(speaker=names[near])
        order = sorted((self.starts | meant).items())
        sure_after: list[str | None] = [None] * len(order)
        for at in reversed(range(len(order) - 1)):
            index, label = order[at + 1]
            is_weak = index in meant and not self._fits(label)
            sure_after[at] = sure_after[at + 1] if is_weak else self._side(label)
        before = None
        for (index, label), after in zip(order, sure_after, strict=True):
            side, written = self._side(label), labels.get(index, label).speaker
            if index in meant:
                if side in (before, after) or (None in (before, after) and not self._fits(label)):
                    continue
                self.starts[index] = label
                self._context.note_once(
                    f"{written!r} on line {label.number} was read as the {side}'s label; "
                    f"if it is part of a message, pass --role {quoted(f'{written}=')}"
                )
            before = side

    def _between_one_side(self, strangers: list[TextLine]) -> Iterator[TextLine]:
        """Those that stand where the other side's turn is missing."""
        starts = sorted(self.starts.values())
        for label in strangers:
            at = bisect(starts, label)
            before, after = (
                self._side(starts[it]) if 0 <= it < len(starts) else None for it in (at - 1, at)
            )
            if before == after or (before, after) == ("user", None):
                yield label


def _fenced(lines: list[TextLine]) -> set[int]:
    """The lines in the code blocks of messages. A block that is never closed does not count."""
    inside: set[int] = set()
    opened, has_begun = None, False
    for index, line in enumerate(lines):
        has_begun |= bool(line.speaker and line.style.strip("`"))
        start = (line.rest if line.rest.startswith("```") else line.text).strip()
        if not has_begun or not start.startswith("```") or "`" in start.lstrip("`"):
            continue
        if opened is not None and not start.strip("`"):
            inside.update(range(opened + 1, index))
            opened = None
        else:
            opened = index
    return inside

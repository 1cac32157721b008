"""The many names that the columns of a table, or the keys of a record, have for the same field."""

import re
import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from llamamem.dialects.chat_dicts import Json
from llamamem.errors import InputError

FIELDS = ("role", "text", "question", "answer", "session", "user", "time", "name", "id", "reply_to")

_ASKER = "(?:user|human|customer|client|patient|student|visitor|caller)"
_REPLIER = "(?:assistant|bot|chatbot|ai|agent|gpt|chatgpt|gemini|claude|doctor)"
_WORDS = "(?:message|msg|text|content|utterance|said|says|turn)"
# Columns of true and false that stand for a role, by the role that true stands for.
_IS_USER = "(?:is|from|isfrom|iscreatedby)(?:user|human|customer)|(?:is)?inbound"
_IS_ASSISTANT = "(?:is|from|isfrom)(?:bot|ai|assistant|agent)|(?:is)?outbound"

# Patterns for names as `simplify` leaves them. Where a record has several, the first here wins.
_SPELLINGS = {
    "session": "sessionid conversationid chatid threadid dialogueid dialogid convid ticketid "
    "caseid interactionid transcriptid conversationno conversationnumber ticketno ticketnumber "
    "casenumber session conversation chat thread ticket",
    "user": "userid customerid clientid accountid customerno customernumber user customer",
    "role": "role senderrole speakerrole authorrole sendertype speakertype authortype usertype "
    f"participanttype {_IS_USER} {_IS_ASSISTANT} sender speaker from sentby author participant "
    "actor who direction",
    "text": "content message text messagetext messagecontent messagebody body utterance msg value",
    "time": "timestamp timestamputc createdat createtime datetime sentat created time date ts "
    "(?:created|log|logged|sent|start|message|chat)(?:at|on|date|time|timestamp) "
    "timestamp(?:iso|local|ms|str) datetime(?:iso|utc)",
    "name": "name speakername sendername authorname username speaker sender author",
    "id": "messageid msgid postid tweetid commentid id",
    "reply_to": "previousresponseid (?:in)?(?:reply|response)to(?:(?!user|screen).*id)? "
    "parent(?:message|post|comment)?id",
    "question": f"{_ASKER}s?(?:{_WORDS}|input|query|question|prompt|request)s?(?:text)? "
    "question(?:s|text|asked)? quer(?:y|ies|ytext) prompt(?:s|text)? instruction "
    f"input(?:{_WORDS})? request(?:{_WORDS})? q pregunta pergunta frage vraag domanda 问题 "
    f"(?!system|{_REPLIER}|is|has|num).+(?:question|query|prompt|input)",
    "answer": f"(?:{_REPLIER}|model|llm)s?(?:{_WORDS}|response|answer|reply|output)s?(?:text)? "
    f"answer(?:s|{_WORDS})? response(?:s|{_WORDS})? reply(?:{_WORDS})? completion "
    f"output(?:{_WORDS})? generatedtext respuesta resposta antwort antwoord risposta réponse 回答 "
    f"(?!{_ASKER}|is|has|num|time).+(?:response|answer|reply|output)",
    # These may as well hold a name or an id, so they count only where nothing better does.
    "asker": f"{_ASKER} you",
    "replier": f"{_REPLIER} a",
    "asker_id": "username useremail email",
    "type": "type messagetype",
}
_PATTERNS = {
    field: re.compile("|".join(f"({pattern})" for pattern in spellings.split()))
    for field, spellings in _SPELLINGS.items()
}


class Layout(NamedTuple):
    """Where the fields are in records that have the same keys."""

    # The keys for each field, best first. A row has `question` and `answer`, or `role` and `text`.
    keys: dict[str, list[str]]
    # For each key that might have been read another way: a note that says how.
    doubts: dict[str, str]
    # If the role is given as true or false: the roles that false and true stand for.
    flag_roles: tuple[str, str] | None

    @property
    def has_speech(self) -> bool:
        """Whether such a record is a message or an exchange."""
        return "question" in self.keys or self.keys.keys() >= {"role", "text"}


class FieldNames:
    """The usual names of the fields, and those that the caller gave with `--column`."""

    def __init__(self, given: Mapping[str, str]) -> None:
        if given.keys() - set(FIELDS):
            raise InputError(f"--column names one of {', '.join(FIELDS)}, as in role=Speaker")
        self.given = given
        self.candidates = lru_cache(256)(self._candidates)
        self.layout = lru_cache(256)(self._layout)

    def get(self, record: Json, field: str) -> Any:
        """The first value that `record` has for `field`, or None."""
        return first_value(record, self.candidates(tuple(record)).get(field, ()))

    def id(self, record: Json, field: str) -> str | None:
        """The user or session that a record names, in itself or in its metadata."""
        found = first_id(record, self.candidates(tuple(record)).get(field, ()))
        if found is None and isinstance(metadata := record.get("metadata"), dict):
            return first_id(metadata, self.candidates(tuple(metadata)).get(field, ()))
        return found

    def _candidates(self, keys: tuple[str, ...]) -> dict[str, list[str]]:
        """For each field, the keys that could be it. A key that the caller named is only that."""
        named = {
            field: [key for key in keys if simplify(key) == simplify(name)][:1] if name else []
            for field, name in self.given.items()
        }
        taken = {key for it in named.values() for key in it}
        found: dict[str, list[str]] = {}
        ranked = [(rank, field, key) for key in keys for field, rank in _ranks(key[:200])]
        for _, field, key in sorted(ranked, key=lambda it: it[0]):
            if key not in taken:
                found.setdefault(field, []).append(key)
        found |= {field: it for field, it in named.items() if it or not self.given[field]}
        return {field: it for field, it in found.items() if it}

    def _layout(self, keys: tuple[str, ...]) -> Layout:
        found, doubts = dict(self.candidates(keys)), dict[str, str]()
        if exchange := self._exchange(found):
            for field, (used, *rivals) in exchange.items():
                if field == "question" and simplify(used) == "instruction":
                    found["details"] = [key for key in rivals if simplify(key) == "input"]
                for key in set(rivals) - set(found.get("details", ())):
                    doubts[key] = (
                        f"{used!r} was read as the {field}; if that is {key!r}, "
                        f"pass {column_hint(field, key)}"
                    )
            spoken = {key for it in exchange.values() for key in it}
            users = [it for it in found.get("user", []) if it not in spoken]
            if "user" not in self.given:
                found["user"] = users or found.get("asker_id", [])
            found |= {"role": [], "text": [], "name": [], "answer": [], **exchange}
        else:
            said = found.pop("question", []) + (answers := found.pop("answer", []))
            found.setdefault("role", found.get("type", []))
            if answers and "text" in found and "text" not in self.given:
                hints = column_hint("question", found["text"][0]), column_hint("answer", answers[0])
                doubts[answers[0]] = (
                    f"{answers[0]!r} was not read; if it is the reply, pass {' '.join(hints)}"
                )
            found.setdefault("text", said)
            found["name"] = [it for it in found.get("name", []) if it not in found["role"][:1]]
        used_fields = {field: found[field] for field in (*FIELDS, "details") if found.get(field)}
        flag = simplify(used_fields.get("role", [""])[0])
        flag_roles = ("assistant", "user") if re.fullmatch(_IS_USER, flag) else None
        flag_roles = ("user", "assistant") if re.fullmatch(_IS_ASSISTANT, flag) else flag_roles
        return Layout(used_fields, doubts, flag_roles)

    def _exchange(self, found: dict[str, list[str]]) -> dict[str, list[str]]:
        """The keys of the question and the answer, if one record holds both."""
        is_asked_for = self.given.get("question") or self.given.get("answer")
        if found.keys() >= {"role", "text"} and not is_asked_for:
            return {}
        questions = found.get("question") or found.get("text", found.get("asker", []))[:1]
        if self.given.get("answer") == "":
            return {"question": questions} if questions and is_asked_for else {}
        answers = found.get("answer")
        if not answers and ("question" in found or "text" not in found):
            answers = found.get("replier", [])[:1]
        return {"question": questions, "answer": answers} if questions and answers else {}


@lru_cache(maxsize=1024)
def simplify(name: str) -> str:
    """The same for `Chat ID`, `chat_id` and `chatId`. A name of symbols alone stays as it is."""
    folded = unicodedata.normalize("NFKC", name[:200]).casefold()
    return re.sub(r"[\W_]+", "", folded) or folded.strip()


@lru_cache(maxsize=4096)
def _ranks(key: str) -> list[tuple[str, int]]:
    name = simplify(key)
    matches = ((field, pattern.fullmatch(name)) for field, pattern in _PATTERNS.items())
    return [(field, match.lastindex or 0) for field, match in matches if match]


def first_value(record: Json, keys: Sequence[str]) -> Any:
    """The value of the first of `keys` that is not empty. pandas writes NaN for an empty one."""
    for key in keys:
        if (value := record[key]) is not None and value != "" and value == value:
            return value
    return None


def first_id(record: Json, keys: Sequence[str]) -> str | None:
    """The value of the first of `keys` that can be an id."""
    for key in keys:
        if (found := to_id(record[key])) is not None:
            return found
    return None


def to_id(value: object) -> str | None:
    """An id as a string, from a string, a whole number or an object that has one."""
    match value:
        case str() | int():
            return str(value) or None
        case {"id": inner} | {"uuid": inner} | {"$oid": inner}:
            return to_id(inner)
        case float() if value.is_integer():
            return str(int(value))
    return None


def column_hint(field: str, name: str) -> str:
    """The option that reads `name` as `field`, quoted for a shell."""
    return f"--column {shlex.quote(f'{field}={name[:60]}')}"


def missing_columns(keys: Sequence[str], fields: FieldNames) -> str:
    """Says why records with these keys hold no speech, and which options would settle it."""
    found = fields.candidates(tuple(keys))
    listed = ", ".join(key[:30] for key in keys[:12])
    for has, lacks in (("question", "answer"), ("answer", "question"), ("role", "text")):
        if has in found and (has == "role" or "role" not in found):
            return f"there is no {lacks} among {listed}; name it with --column {lacks}=NAME"
    lacks = "role" if "text" in found else "text"
    return (
        f"there is no {lacks} among {listed}; pass --column role=NAME --column text=NAME for one "
        "message a row, or --column question=NAME --column answer=NAME for one exchange a row"
    )

"""The keys by which LlamaIndex's `BaseChatStore`, and Redis, know a session."""

import re

from llamamem.repository.lists import MESSAGES
from llamamem.repository.names import decode_id, encode_id, scope_of, user_id_of

# The session that a bare key, as stock LlamaIndex code passes it, stands for.
BARE_KEY_SESSION = "chat_store"


def full_name(prefix: str, owner: str, name: str) -> str:
    """A list's name among all users' lists. Redis Cluster keeps equal `{…}` parts on one slot."""
    return f"{prefix}:{{u:{owner}}}:{name}"


def chat_key(prefix: str, owner: str, session_id: str) -> str:
    """The `BaseChatStore` key of a session. On Redis it is the key of the list itself."""
    return full_name(prefix, owner, MESSAGES.of(session_id).name)


def parse_chat_key(prefix: str, key: str, scope: str = "") -> tuple[str, str]:
    """The owner and session of a key. One that is not a session of `scope` is a user of its own."""
    match = re.fullmatch(rf"{re.escape(prefix)}:\{{u:([^{{}}]*)\}}:{MESSAGES.name}:(.*)", key)
    if match and scope_of(match[1]) == scope:
        return scope + encode_id(user_id_of(match[1])), decode_id(match[2])
    return scope + encode_id(key), BARE_KEY_SESSION

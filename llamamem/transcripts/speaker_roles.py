"""The many names that transcripts have for the same role."""

from collections.abc import Mapping

from llamamem.errors import InputError
from llamamem.records.message import Role
from llamamem.transcripts.field_names import simplify

# Spelt as `simplify` leaves them.
_NAMES: dict[Role, str] = {
    "user": "user human customer client caller visitor guest member patient student enduser "
    "prompter me you q question inbound incoming prompt query input userinput usermessage "
    "userquery userquestion userprompt humanmessage",
    "assistant": "assistant ai bot chatbot agent gpt chatgpt claude gemini bard bing copilot model "
    "llm aiassistant virtualassistant support supportagent operator advisor coach rep "
    "representative staff a answer outbound outgoing grok deepseek perplexity cursor codex "
    "githubcopilot response reply output botresponse botreply botmessage airesponse aimessage "
    "assistantresponse assistantmessage chatbotresponse modelresponse llmresponse "
    "chatgptresponse clauderesponse geminiresponse",
    "tool": "tool function observation toolresult toolresponse functionresponse ipython",
    "system": "system developer",
}
_USUAL = {name: role for role, names in _NAMES.items() for name in names.split()}


class SpeakerRoles:
    """The usual names of the four roles, and those that the caller gave with `--role`."""

    def __init__(self, given: Mapping[str, str]) -> None:
        if unknown := [role for role in given.values() if role and simplify(role) not in _USUAL]:
            raise InputError(f"--role: {unknown[0]!r} is not user, assistant, tool or system")
        # None for a name that the caller says is no speaker.
        self.given = {simplify(name): _USUAL.get(simplify(role)) for name, role in given.items()}
        self._all = _USUAL | self.given

    def find(self, name: object) -> Role | None:
        """The role of a speaker, or None if it has none."""
        return self._all.get(simplify(name)) if isinstance(name, str) else None

    def of(self, name: object) -> Role | None:
        """As `find`, but an unknown speaker is an error. None if it is to be left out."""
        if isinstance(name, str) and (simple := simplify(name)) in self._all:
            return self._all[simple]
        if not name:
            raise InputError("the message has no role")
        raise InputError(f"the role {str(name)[:60]!r} is unknown; {role_hint(str(name)[:60])}")

    def is_own_name(self, name: object) -> bool:
        """Whether the caller gave a role to this name, and it is worth keeping as a name."""
        if not self.given or not isinstance(name, str):
            return False
        return simplify(name) in self.given and simplify(name) not in ("true", "false", "0", "1")


def role_hint(name: str) -> str:
    """The option that gives `name` a role, quoted for a shell."""
    user, assistant = (quoted(f"{name}={role}") for role in ("user", "assistant"))
    return f"pass --role {user} or {assistant}"


def quoted(argument: str) -> str:
    """In single quotes, as a shell reads them."""
    return "'" + argument.replace("'", "'\\''") + "'"

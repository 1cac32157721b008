"""The JSON bodies of requests. The engine checks the values."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from llamamem.records.prompt_record import Kind

MAX_PAGE = 1000


class RequestBody(BaseModel):
    """An unknown key is refused, and no value is converted from another type."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class AddBody(RequestBody):
    """Messages to store."""

    messages: list[dict[str, Any]] = Field(examples=[[{"role": "user", "content": "I moved."}]])
    """In OpenAI's form, Anthropic's, Gemini's, LangChain's or pydantic-ai's."""
    fence: str | None = None
    """From the context that the reply was made with. Refused with 409 after an erasure."""


class RecallOptions(RequestBody):
    """What a prompt may draw on."""

    shared: list[str] = Field(default=[], max_length=100)
    """Other users whose memories are recalled from too."""
    timezone: str | None = Field(default=None, examples=["America/Denver"])


class ContextBody(RecallOptions):
    """A question that the client is about to send to its model."""

    question: str
    now: str | None = None
    """The ISO 8601 time that "last Friday" counts from."""
    system_prompt: str | None = None


class DecisionBody(RequestBody):
    """A decision on a call that waits for approval."""

    call_id: str
    approve: bool
    reason: str = ""
    """For a refusal. The model is told."""
    arguments: dict[str, Any] | None = None
    """What the decider saw. If given, the call must have exactly these, once masked."""


class ChatBody(RecallOptions):
    """Either a `message` or `decisions`."""

    message: str | list[dict[str, Any]] | None = Field(default=None, examples=["Hello"])
    """Text, or OpenAI's content parts. An attachment must be a `data:` URL."""
    decisions: list[DecisionBody] = []
    turn_id: str | None = None
    """A request that repeats it gets the same reply, and no tool runs twice."""


class SearchBody(RequestBody):
    """A search of one user's memory."""

    query: str
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 5
    session_id: str | None = None
    kind: Kind | list[Kind] | None = None
    since: str | None = None
    until: str | None = None
    where: dict[str, Any] | None = None
    """Values that a message's metadata must have."""
    min_relevance: Annotated[float, Field(ge=0, le=1)] = 0


class DetailsBody(RequestBody):
    """A session's title and metadata. What is left out stays."""

    title: str | None = None
    metadata: dict[str, Any] | None = None


class FactBody(RequestBody):
    """A fact, added by hand."""

    text: str
    topic: str | None = None
    """The topic of the fact that this one corrects."""
    standing: bool = False
    """Whether it goes into every prompt."""


class ForgetBody(RequestBody):
    """What to forget: a subject, or chosen messages."""

    about: str | None = None
    message_ids: list[str] = []
    dry_run: bool = False
    """Only show the matches."""

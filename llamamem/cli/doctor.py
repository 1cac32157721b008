"""`llamamem doctor`: one small call to each part, and what to do about each that fails."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer

from llamamem.cli.common import ConfigOption, JsonOption, console, plain, print_json
from llamamem.errors import LlamaMemError, ModelError, RecallError

if TYPE_CHECKING:
    from llamamem.config.schema import Config, LLMConfig

# The trial message is stored in a tenant of its own, so that it meets no real user's memory.
_TENANT, _USER, _TRIAL = "llamamem-doctor", "doctor", "The lighthouse keeper checks the lamp."
_STYLES = {"ok": "green", "failed": "red", "skipped": "yellow"}


class CheckResult(NamedTuple):
    """How one part did: `ok`, `failed` or `skipped`. A failure comes with `advice`."""

    name: str
    status: str
    detail: str
    advice: str = ""


def doctor(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Check the config, the store, the embedder, the index and the model."""
    results = []
    for result in _run_checks(config):
        results.append(result)
        if not as_json:
            line = f"{result.status:<8}{result.name}: {result.detail}"
            console.print(plain(line), style=_STYLES[result.status], soft_wrap=True)
            if result.advice:
                console.print(plain(f"{'':<8}{result.advice}"), soft_wrap=True)
    if as_json:
        print_json([result._asdict() for result in results])
    if any(result.status == "failed" for result in results):
        raise typer.Exit(1)


def _run_checks(path: Path | None) -> Iterator[CheckResult]:
    from llamamem.config import load_config

    try:
        config = load_config(path)
    except (LlamaMemError, OSError) as error:
        advice = "Correct the config. docs/configuration.md lists every setting."
        yield CheckResult("config", "failed", str(error), advice)
        return
    yield CheckResult("config", "ok", str(path or "the defaults"))
    yield from _check_memory(config)
    yield from _check_models(config)


def _check(
    name: str, attempt: Callable[[], str], advice: Callable[[Exception], str]
) -> CheckResult:
    try:
        return CheckResult(name, "ok", attempt())
    except (LlamaMemError, OSError) as error:
        return CheckResult(name, "failed", str(error), advice(error))


def _check_memory(config: Config) -> Iterator[CheckResult]:
    store = _check(
        "store", lambda: _try_memory(config, search=False), lambda _: _store_advice(config)
    )
    yield store
    if not config.recall.enabled:
        yield from (CheckResult(it, "skipped", "recall is off") for it in ("embedder", "index"))
        return
    embedder = _check("embedder", lambda: _try_embedder(config), lambda _: _embedder_advice(config))
    yield embedder
    if failed := [it.name for it in (store, embedder) if it.status == "failed"]:
        yield CheckResult("index", "skipped", f"it needs the {' and the '.join(failed)}")
    else:
        yield _check(
            "index", lambda: _try_memory(config, search=True), lambda _: _index_advice(config)
        )


def _try_memory(config: Config, search: bool) -> str:
    """Store a message, read it back or search for it, and erase it."""
    from llamamem import create_engine

    # With no model, the engine starts none of the real users' pending summaries and facts.
    recall = config.recall.model_copy(update={"enabled": search})
    with create_engine(config.model_copy(update={"llm": None, "recall": recall})) as engine:
        trial = engine.tenant(_TENANT)
        trial.add([{"role": "user", "content": _TRIAL}], _USER)
        try:
            if not search:
                trial.session(_USER).messages()
                return engine.store.location
            if not trial.search(_TRIAL, _USER):
                raise RecallError("a message that was just stored was not found")
            return "a Qdrant server" if config.recall.url else "embedded Qdrant"
        finally:
            trial.erase(_USER)


def _try_embedder(config: Config) -> str:
    from llamamem.models.building import build_embedding
    from llamamem.recall.embedding import LlamaIndexEmbedder
    from llamamem.recall.local_model import LocalEmbedder

    given = build_embedding(config.recall.embedding)
    embedder = LlamaIndexEmbedder(given) if given else LocalEmbedder(config.recall.embedding.model)
    return f"{embedder.name}, {len(embedder.query(_TRIAL))} dimensions"


def _check_models(config: Config) -> Iterator[CheckResult]:
    if config.llm is None:
        yield CheckResult("model", "skipped", "the config says `llm: null`")
        return
    others = [task.model for task in (config.summaries, config.facts) if task.enabled]
    for name in dict.fromkeys(filter(None, [config.llm.model, *others])):
        settings = config.llm.model_copy(update={"model": name, "max_retries": 0})
        yield _check("model", partial(_try_model, settings), _model_advice)


def _try_model(settings: LLMConfig) -> str:
    """The call offers a tool, since some models take chat but refuse tools."""
    from llama_index.core.llms import ChatMessage
    from llama_index.core.tools import FunctionTool

    from llamamem.models.building import build_model
    from llamamem.runtime.loops import HOME

    tool = FunctionTool.from_defaults(lambda text: text, "echo", "Repeats a text.")
    model = build_model(settings)
    tools = [tool] if settings.function_calling else []
    HOME.wait_for(model.reply([ChatMessage("Say OK.")], tools=tools))
    return model.name


def _store_advice(config: Config) -> str:
    if config.store.type == "file":
        return "Check that store.path is a folder that you may write to, on a disk with room."
    return "Check that the server is running, and that store.url has its address and password."


def _embedder_advice(config: Config) -> str:
    if config.recall.embedding.class_path:
        return "Check recall.embedding: its class must be installed, and its key and URL right."
    return (
        "Check recall.embedding.model. The model is downloaded from Hugging Face on first use; "
        "with no network, give the path of a folder that holds it."
    )


def _index_advice(config: Config) -> str:
    if config.recall.url:
        return "Check that Qdrant is running at recall.url, and check recall.api_key."
    return "Check that you may write to recall.path, or else store.path, and that it has room."


def _model_advice(error: Exception) -> str:
    if not isinstance(error, ModelError):
        return "Install the package of llm.class, and check its options. See docs/models.md."
    if error.timed_out:
        return "The model is slow to answer. Raise llm.timeout."
    match error.status:
        case None if "no language model" in error.summary:
            return "Name a model as docs/models.md shows, or write `llm: null` for memory alone."
        case None:
            return "Check that the server is running, and that llm.base_url has its address."
        case 401 | 403:
            return "Check llm.api_key or the provider's variable, and that it may use this model."
        case 404:
            return "Check llm.model, and llm.base_url, which for most servers ends in /v1."
        case 402 | 429:
            return "Check the account's credit and rate limits."
        case status if status >= 500 and "tool" not in str(error):
            return "The provider has a fault. Try again later, or read your server's log."
    return "Check llm.model and llm.options. If it takes no tools, set llm.function_calling: false."

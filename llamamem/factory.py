"""Assembles an engine from its config. Nothing else reads the whole config."""

import atexit
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.llms import LLM

from llamamem.agent.forget_tool import forget_tool
from llamamem.agent.runner import Runner
from llamamem.agent.search_tool import search_tool
from llamamem.agent.tools import ToolLike
from llamamem.config import Config, ConfigSource, load_config
from llamamem.distill.distiller import Distiller
from llamamem.distill.fact_finding import Facts, Similar
from llamamem.distill.factbook import FactBook
from llamamem.distill.summaries import Summaries
from llamamem.distill.task import Task
from llamamem.engine import Engine
from llamamem.erasure import Eraser
from llamamem.errors import ConfigError
from llamamem.health import Monitor
from llamamem.layers import index_folder, open_layers, open_store
from llamamem.memory.builder import PromptBuilder
from llamamem.memory.session_view import MemorySource
from llamamem.memory.window import Window
from llamamem.models import Model
from llamamem.models.building import build_embedding, build_model
from llamamem.privacy.audit import check_actor
from llamamem.privacy.forgetter import Forgetter
from llamamem.privacy.redaction import Redact, Redactor
from llamamem.privacy.rekeying import EncryptionReport, RekeyProgress, rekey
from llamamem.repository.directory import SessionDirectory
from llamamem.retention import Retention
from llamamem.stores.base import Store
from llamamem.stores.simple import SimpleStore
from llamamem.stores.sqlite import FileStore

if TYPE_CHECKING:
    from llama_index.core.postprocessor.types import BaseNodePostprocessor

# The summary never takes more of the window than this.
SUMMARY_SHARE = 0.25


def create_engine(
    config: ConfigSource = None,
    *,
    llm: LLM | None = None,
    embed_model: BaseEmbedding | None = None,
    tools: Sequence[ToolLike] | None = None,
    retriever: BaseRetriever | None = None,
    store: Store | None = None,
    postprocessors: Sequence[BaseNodePostprocessor] = (),
    redact: Redact | None = None,
) -> Engine:
    """`config` is a YAML path, a dict or a `Config`. Objects take the place of what it names.

    `redact` is given each text before it is stored, and returns what may be stored of it.
    """
    config = load_config(config)
    _check_type("llm", llm, LLM, "a LlamaIndex LLM")
    _check_type("embed_model", embed_model, BaseEmbedding, "a LlamaIndex embedding model")
    _check_type("store", store, Store, "a llamamem.stores.base.Store, which can store a turn whole")
    _check_type("retriever", retriever, BaseRetriever, "a LlamaIndex retriever")
    _check_type("tools", tools, Iterable, "a list of tools")
    if redact is not None and not callable(redact):
        raise ConfigError(f"`redact` must be a function of a text, not {type(redact).__name__}")
    redactor = Redactor(config.privacy.redact, config.privacy.patterns, redact)
    model = build_model(config.llm) if llm is None else Model.of(llm)
    if embed_model is None and config.recall.enabled:
        embed_model = build_embedding(config.recall.embedding)
    window = _window(config, model)

    with ExitStack() as resources:  # Closed last to first.
        if store is None:
            store = open_store(config.store)
            resources.callback(store.close)
        logs, leases, recall = open_layers(
            config,
            store,
            resources,
            redactor=redactor,
            index_folder=index_folder(config, _store_folder(config, store)),
            embed_model=embed_model,
            postprocessors=postprocessors,
        )
        repository = logs.repository
        if redactor or config.privacy.key:  # So that `engine.store`'s chat methods follow them.
            store = store.seen_through(logs)

        book = FactBook(repository)
        tasks = _background_tasks(config, llm, model, window, book, recall.similar_facts)
        distiller = Distiller(logs, leases, tasks, config.facts.idle)
        resources.callback(distiller.close)
        eraser = Eraser(repository, recall)
        resources.callback(eraser.close)
        forgetter = Forgetter(repository, recall, config.recall.enabled)
        retention = Retention(repository, leases)
        resources.callback(retention.close)

        recall_limit = config.recall.token_limit * (config.recall.enabled or config.facts.enabled)
        builder = PromptBuilder(window, recall, recall_limit, config.window.state_keys)
        searches = config.recall.enabled and config.recall.search_tool
        own_tools = [search_tool(recall)] if searches else []
        own_tools += [forget_tool(forgetter)] if config.privacy.forget_tool else []
        runner = Runner(config, leases, model, tools or (), own_tools, retriever)
        resources.callback(runner.close)
        distiller.start()
        retention.start()
        # Native code must not be running when the interpreter ends.
        owned = resources.pop_all()
        atexit.register(owned.close)
        owned.callback(atexit.unregister, owned.close)
        return Engine(
            config=config,
            store=store,
            logs=logs,
            model=model,
            recall=recall,
            distiller=distiller,
            _runner=runner,
            _memories=MemorySource(store, logs, builder, eraser.erase),
            _eraser=eraser,
            _forgetter=forgetter,
            _retention=retention,
            _monitor=Monitor(repository, distiller, recall, retention),
            _facts=book,
            _directory=SessionDirectory(repository),
            _resources=owned,
        )


def encrypt_store(
    config: ConfigSource = None,
    *,
    store: Store | None = None,
    actor: str | None = None,
    progress: RekeyProgress = lambda done, total: None,
) -> EncryptionReport:
    """Bring the whole store under `privacy.key`, from the clear or from `privacy.old_keys`.

    If it is cut short, call it again.
    """
    config = load_config(config)
    check_actor(actor)
    if not config.privacy.key:
        raise ConfigError("set privacy.key first; `llamamem keygen` makes one")
    with ExitStack() as resources:
        if store is None:
            store = open_store(config.store)
            resources.callback(store.close)
        report = rekey(store, config.privacy.keys, actor, progress)
        if not report.is_rotation:  # The index was made without a key. It fills again by itself.
            idle = config.with_changes(summaries={"enabled": False}, facts={"enabled": False})
            with create_engine(idle.model_copy(update={"llm": None}), store=store) as engine:
                engine.recall.clear_index()
    return report


def _store_folder(config: Config, store: Store) -> Path | None:
    """None for a store that ends with the process."""
    if isinstance(store, SimpleStore):
        return None
    return Path(store.path) if isinstance(store, FileStore) else config.store.path


def _window(config: Config, model: Model) -> Window:
    limit, summaries = config.window.token_limit, config.summaries
    has_summary = summaries.enabled and model.is_set
    summary_tokens = min(summaries.token_limit, int(limit * SUMMARY_SHARE)) if has_summary else 0
    return Window(limit, config.window.max_turns, summary_tokens)


def _background_tasks(
    config: Config, given: LLM | None, main: Model, window: Window, book: FactBook, similar: Similar
) -> dict[Task[Any], int]:
    """The enabled kinds of background work, and how many calls each may make at once."""
    summaries, facts, zone = config.summaries, config.facts, ZoneInfo(config.timezone)
    tasks: dict[Task[Any], int] = {}
    if summaries.enabled:
        model = _distilling_model(config, summaries.model, given, main)
        task = Summaries(model, summaries, window, zone=zone, closes_sessions=not facts.enabled)
        tasks[task] = summaries.concurrency
    if facts.enabled:
        model = _distilling_model(config, facts.model, given, main)
        recaps = summaries.enabled
        tasks[Facts(model, facts, zone=zone, book=book, similar=similar, writes_recaps=recaps)] = (
            facts.concurrency
        )
    return tasks


def _distilling_model(config: Config, name: str | None, given: LLM | None, main: Model) -> Model:
    """The model for summaries or facts: the main one, or `name` from the same provider."""
    if given is not None and name is not None:
        # The `llm` section may point at a server that the caller never meant to use.
        raise ConfigError("summaries.model and facts.model cannot be used with an `llm=` object")
    if given is not None or config.llm is None or (config.llm.class_path and name is None):
        return main
    # A cap that was meant for replies would cut their JSON short.
    changes = {"model": name or config.llm.model, "max_tokens": None}
    return build_model(config.llm.model_copy(update=changes))


def _check_type(name: str, value: object, kind: type, wanted: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"`{name}` must be {wanted}, not {type(value).__name__}")

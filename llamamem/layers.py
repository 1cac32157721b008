"""Opens the store, the repository and recall: what an engine and the reading commands share."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from llamamem.catalogue import Catalogue
from llamamem.config import Config, ConfigSource, load_config
from llamamem.config.schema import StoreConfig
from llamamem.privacy.encryption import open_lists
from llamamem.privacy.redaction import Redactor
from llamamem.recall.service import Recall
from llamamem.repository.core import Repository
from llamamem.repository.directory import SessionDirectory
from llamamem.repository.leases import Leases
from llamamem.repository.names import tenant_scope
from llamamem.repository.session_log import SessionLogs
from llamamem.stores.contract import Lists
from llamamem.stores.sqlite_database import FileLists

if TYPE_CHECKING:
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.postprocessor.types import BaseNodePostprocessor

    from llamamem.stores.base import Store


def open_store(config: StoreConfig) -> Store:
    """The store that the config names."""
    url = config.url.get_secret_value() if config.url else ""
    match config.type:
        case "simple":
            from llamamem.stores.simple import SimpleStore

            return SimpleStore()
        case "file":
            from llamamem.stores.sqlite import FileStore

            return FileStore(config.path.expanduser(), timeout=config.timeout)
        case "redis":
            from llamamem.stores.redis import RedisStore

            return RedisStore(url, prefix=config.prefix, timeout=config.timeout)
        case "postgres":
            from llamamem.stores.postgres import PostgresStore

            return PostgresStore(url, prefix=config.prefix, timeout=config.timeout)


def index_folder(config: Config, store_folder: Path | None) -> Path | None:
    """Where the embedded index goes. None is for a temporary one."""
    folder = config.recall.path or (store_folder and store_folder / "index")
    return folder and folder.expanduser().absolute()


def open_layers(
    config: Config,
    store: Lists,
    resources: ExitStack,
    *,
    redactor: Redactor,
    index_folder: Path | None,
    embed_model: BaseEmbedding | None,
    postprocessors: Sequence[BaseNodePostprocessor] = (),
) -> tuple[SessionLogs, Leases, Recall]:
    """The layers over `store`. Closing `resources` closes them."""
    repository = Repository(open_lists(store, config.privacy.keys), config.store.ttl, redactor)
    resources.callback(repository.close)
    leases = Leases(repository)
    resources.callback(leases.close)
    recall = Recall(
        repository,
        leases,
        config.recall,
        folder=index_folder,
        max_facts=config.facts.max_facts if config.facts.enabled else 0,
        embed_model=embed_model,
        postprocessors=postprocessors,
    )
    resources.callback(recall.close)
    return SessionLogs(repository, config.window.token_limit), leases, recall


@contextmanager
def open_catalogue(source: ConfigSource, tenant: str | None = None) -> Iterator[Catalogue]:
    """The listing and searching part of an engine, with no model and no background summaries.

    With the file store and a local embedding model, it does not import LlamaIndex.
    """
    config, embed_model = load_config(source), None
    if config.recall.enabled and config.recall.embedding.class_path:
        from llamamem.models.building import build_embedding

        embed_model = build_embedding(config.recall.embedding)
    with ExitStack() as resources:
        kind, path = config.store.type, config.store.path
        store = (
            FileLists(path, config.store.timeout) if kind == "file" else open_store(config.store)
        )
        resources.callback(store.close)
        logs, _, recall = open_layers(
            config,
            store,
            resources,
            redactor=Redactor(config.privacy.redact, config.privacy.patterns),
            index_folder=index_folder(config, None if kind == "simple" else path),
            embed_model=embed_model,
        )
        yield Catalogue(
            config=config,
            logs=logs,
            recall=recall,
            _directory=SessionDirectory(logs.repository),
            scope="" if tenant is None else tenant_scope(tenant, ""),
        )

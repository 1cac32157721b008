"""Embedding on this machine, through fastembed. A process loads each model once."""

import json
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

# Its fork hook blocks the loading of a model. Hooks run newest first, so it must precede ours.
from filelock import FileLock  # noqa: F401
from platformdirs import user_cache_path

from llamamem.config.schema import EmbeddingConfig
from llamamem.errors import RecallError
from llamamem.recall.embedding import Embedder, ModelMissing
from llamamem.records.vectors import text_key
from llamamem.runtime.cache import Cache
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.pools import SLOW

if TYPE_CHECKING:
    from fastembed import TextEmbedding

DEFAULT_MODEL = EmbeddingConfig().model
RETRY_SECONDS = 30
FORK_WAIT_SECONDS = 30
THREADS = min(os.process_cpu_count() or 1, 8)
TEXTS_PER_THREAD = 64
# Fewer texts than this are not worth another thread.
FEW_TEXTS = 8
RECENT_QUESTIONS = 1000
# Where a folder may have its model, in order of preference.
ONNX_FILES = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_OPTIONAL_FILES = ("config.json", "special_tokens_map.json")
# The default model spends a tenth of its time on these, and recalls no worse without them.
_MARKS = '.,!;:"\u201c\u201d*#`()[]_-'


class LocalEmbedder(Embedder):
    """A model that fastembed knows by name, or an ONNX model in a folder."""

    def __init__(self, name: str = DEFAULT_MODEL) -> None:
        super().__init__(name, THREADS * TEXTS_PER_THREAD)
        # A question is soon stored, and the default model embeds it just as it embeds a passage.
        self._questions: Cache[int, Any] = Cache(RECENT_QUESTIONS)

    def load(self, patience: float | None = None) -> None:
        """Load the model. A download that takes over `patience` seconds raises `ModelMissing`."""
        _models.get(self.name, patience)

    def _identity(self) -> str:
        # One folder may have another path on each machine.
        return Path(self.name).name if Path(self.name).expanduser().is_dir() else self.name

    def _embed_texts(self, texts: list[str]) -> Sequence[Any]:
        model = _models.get(self.name)
        vectors: dict[str, Any] = {}
        rest = iter(sorted(texts, key=len, reverse=True))  # So that the threads end together.

        # An int8 model scales each batch as a whole, so a text's vector would depend on its
        # neighbours. One at a time is exact, and with no padding it is no slower.
        def embed_the_rest() -> None:
            for text in rest:
                vectors[text] = self._questions.get(text_key(text))
                if vectors[text] is None:
                    vectors[text] = next(iter(model.passage_embed([self._as_input(text)])))

        threads = min(THREADS, len(texts) // FEW_TEXTS)
        others = [SLOW.submit(embed_the_rest) for _ in range(threads - 1)]
        embed_the_rest()
        for other in others:
            if not other.cancel():  # One that a busy pool never began is not waited for.
                other.result()
        return [vectors[text] for text in texts]

    def _embed_query(self, text: str) -> Any:
        vector = next(iter(_models.get(self.name).query_embed(self._as_input(text))))
        if self.name == DEFAULT_MODEL:
            self._questions.put(text_key(text), vector)
        return vector

    def _as_input(self, text: str) -> str:
        if self.name != DEFAULT_MODEL:
            return text
        return " ".join([word.strip(_MARKS) for word in text.split()]).strip() or text


class _Models:
    """The loaded models. Those that are not on disk are downloaded in the background."""

    def __init__(self) -> None:
        self._loaded: dict[str, TextEmbedding] = {}
        self._inherited: list[TextEmbedding] = []
        self.after_fork()
        restart_after_fork(self)

    def before_fork(self) -> None:
        """A child forked during another thread's import would wait for that import for ever."""
        if self._lock.acquire(timeout=FORK_WAIT_SECONDS):
            self._lock.release()

    def after_fork(self) -> None:
        """A thread of the parent may have held a model's locks, so neither use nor free it."""
        self._inherited += self._loaded.values()
        self._loaded, self._lock = {}, threading.Lock()
        # Each with the time when it began.
        self._downloads: dict[str, tuple[Future[None], float]] = {}

    def get(self, name: str, patience: float | None = None) -> TextEmbedding:
        """The model. `patience` counts from the start of its download, so few callers wait."""
        if model := self._loaded.get(name):
            return model
        with self._lock:
            if self._load(name):
                return self._loaded[name]
            download, began = self._downloads.get(name, (None, 0))
            if not download or (download.done() and time.monotonic() > began + RETRY_SECONDS):
                download, began = SLOW.submit(_download, name), time.monotonic()
                self._downloads[name] = download, began
        left = None if patience is None else began + patience - time.monotonic()
        if left is None or left > 0:
            wait([download], left)
        if not download.done():
            raise ModelMissing(name, "is still being downloaded")
        with self._lock:
            if self._load(name):
                return self._loaded[name]
        raise ModelMissing(
            name,
            f"is not in {_cache()}, and could not be downloaded from "
            f"Hugging Face ({type(download.exception()).__name__})",
        )

    def _load(self, name: str) -> bool:
        from fastembed import TextEmbedding

        try:
            if name not in self._loaded and (folder := _folder_of(name)):
                # Callers bring the threads: onnxruntime's own would spin between texts.
                self._loaded[name] = TextEmbedding(
                    name, _cache(), threads=1, specific_model_path=str(folder)
                )
        except Exception as error:
            raise RecallError(f"the embedding model {name} could not be loaded: {error}") from None
        return name in self._loaded


_models = _Models()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_models.before_fork)


def _cache() -> str:
    # fastembed's own default is the temporary folder, which a restart empties.
    return str(os.environ.get("FASTEMBED_CACHE_PATH") or user_cache_path("llamamem") / "models")


def _description(name: str) -> dict[str, Any] | None:
    from fastembed import TextEmbedding

    known = TextEmbedding.list_supported_models()
    return next((it for it in known if it["model"].lower() == name.lower()), None)


def _register(name: str, model_file: str, uses_first_token: bool = False) -> None:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    if not _description(name):
        pooling = PoolingType.CLS if uses_first_token else PoolingType.MEAN
        TextEmbedding.add_custom_model(name, pooling, True, ModelSource(hf=name), 384, model_file)


def _folder_of(name: str) -> Path | None:
    """Make the model known to fastembed, and return its folder if it is on disk."""
    from huggingface_hub import try_to_load_from_cache

    if (folder := Path(name).expanduser()).is_dir():
        if not (found := [file for file in ONNX_FILES if (folder / file).is_file()]):
            raise ValueError(f"that folder has none of {', '.join(ONNX_FILES)}")
        pooling = folder / "1_Pooling/config.json"  # As sentence-transformers writes it.
        settings = json.loads(pooling.read_bytes()) if pooling.is_file() else {}
        uses_first_token = settings.get("pooling_mode_cls_token") or (
            settings.get("pooling_mode") == "cls"
        )
        _register(name, found[0], uses_first_token)
        return folder
    _register(DEFAULT_MODEL, ONNX_FILES[0])
    if (description := _description(name)) is None:
        raise ValueError(
            "it is not a folder, and fastembed has no such model. "
            "For any other, set recall.embedding.class"
        )
    model_file = description["model_file"]
    path = try_to_load_from_cache(description["sources"]["hf"], model_file, _cache())
    return Path(path.removesuffix(str(Path(model_file)))) if isinstance(path, str) else None


def _download(name: str) -> None:
    """Not left to fastembed, whose threads would keep the process from ending."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    description: Any = _description(name)
    repository = description["sources"]["hf"]
    for file in (*_TOKENIZER_FILES, *description["additional_files"]):
        hf_hub_download(repository, file, cache_dir=_cache())
    for file in _OPTIONAL_FILES:
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(repository, file, cache_dir=_cache())
    # It comes last, since its presence says that the download is whole.
    hf_hub_download(repository, description["model_file"], cache_dir=_cache())

"""The list of sections, and the sealed process in which each one runs."""

import os
import pkgutil
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from scripts.benchmark.report import Table

USUAL_SECTIONS = {
    "window": "window:on_file",
    "window-redis": "window:on_redis",
    "recall": "recall:beside_mem0",
    "streaming": "versions:streaming",
    "commands": "versions:commands",
    "turn": "turn:overhead",
    "turn-features": "turn_features:through_each_interface",
    "encryption": "turn_features:with_a_key",
    "prefix": "prefix:share",
    "growth-window": "growth:window",
    "paging": "growth:paging",
    "replay": "replaying:short_and_long",
    "vectors-first-prompt": "vectors:first_prompt",
    "vectors-removal": "vectors:removal",
    "vectors-bytes": "vectors:stored_bytes",
    "load-file": "load:on_file",
    "load-redis": "load:on_redis",
    "load-postgres": "load:on_postgres",
    "features": "features:at_two_sizes",
}
# These take minutes each, so they run only when they are named.
LONG_SECTIONS = {
    "growth-recall": "growth:recall",
    "vectors-giant": "vectors:giant",
    "vectors-memory": "vectors:memory",
    "start-up": "users:start_up",
    "idle": "background:idle",
    "flush": "background:flush",
    "keeping-up": "background:keeping_up",
    "service": "service:context",
    "service-users": "service:finding_users",
    "replay-large": "replaying:large_files",
}
SECTIONS = USUAL_SECTIONS | LONG_SECTIONS
_OFFLINE = {
    "MEM0_TELEMETRY": "False",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
}


def fetch_embedding_model() -> None:
    """The one download, and only if llamamem has not made it before."""
    from llamamem.recall.local_model import LocalEmbedder

    LocalEmbedder().load()


def run_section(name: str, divisor: int, with_peers: bool) -> list[Table]:
    """Call it in a new process: the peers read the environment when they are imported."""
    for variable in list(os.environ):
        if variable.startswith(("OPENAI_", "OPENROUTER_", "LANGSMITH_", "LANGCHAIN_", "MEM0_")):
            del os.environ[variable]
    os.environ.setdefault("FASTEMBED_CACHE_PATH", str(user_cache_path("llamamem") / "models"))
    with tempfile.TemporaryDirectory(prefix="llamamem-benchmark-") as folder:
        os.environ.update(_OFFLINE, HOME=folder, MEM0_DIR=f"{folder}/mem0")
        return measure(name, Path(folder), divisor, with_peers)


def measure(name: str, folder: Path, divisor: int, with_peers: bool) -> list[Table]:
    from scripts.benchmark.bench import Bench

    section = pkgutil.resolve_name(f"{__package__}.{SECTIONS[name]}")
    with Bench(folder, divisor, with_peers) as bench:
        return list(section(bench))

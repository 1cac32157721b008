"""The exports of particular programs, each a short mapping onto the shared shapes.

To add one, add a module that sets `FORMAT`. The module's name is its name in `--format`.
"""

import pkgutil
from functools import cache
from importlib import import_module

from llamamem.transcripts.recorded import ConversationFormat, MessageFormat


@cache
def all_formats() -> dict[str, ConversationFormat | MessageFormat]:
    """Every format in this package, by name."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {it.replace("_", "-"): import_module(f"{__name__}.{it}").FORMAT for it in names}

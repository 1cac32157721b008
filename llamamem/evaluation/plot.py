"""Evidence recall against tokens, one panel for each set."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from llamamem.errors import InputError
from llamamem.evaluation.run import Result

FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Refuse now what would fail after a long run."""
    if find_spec("matplotlib") is None:
        raise InputError("a plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"a plot's name must end in one of {', '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent} for the plot")


def plot(results: Sequence[Result], path: Path) -> None:
    """Draw `results` into an image file."""
    from matplotlib.figure import Figure

    sets = list(dict.fromkeys(result.set for result in results))
    figure = Figure(figsize=(0.6 + 3.2 * len(sets), 3.4), layout="constrained")
    panels = figure.subplots(1, len(sets), sharey=True, squeeze=False)[0]
    for name, panel in zip(sets, panels, strict=True):
        for system in dict.fromkeys(result.system for result in results):
            line = [it for it in results if (it.set, it.system) == (name, system)]
            tokens, recall = [it.tokens for it in line], [it.evidence_recall for it in line]
            panel.plot(tokens, recall, marker="o", label=system)
        panel.set_title(name, parse_math=False)
        panel.set(xlabel="Tokens recalled", xlim=(0, None), ylim=(0, 1))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Evidence recall")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)

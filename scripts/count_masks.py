"""Lists what masking would hide in some files, so that false masks can be counted, and times it.

python scripts/count_masks.py FOLDER_OR_FILE... [--kinds card ssn iban secret]
"""

import argparse
import gzip
import json
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from llamamem.privacy.masking import KINDS, without_secrets
from llamamem.privacy.selection import values_in


def texts_in(path: Path) -> Iterator[str]:
    """Each string and number of a JSON or JSON Lines file, or else each line."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    content = data.decode(errors="replace")
    for part in [content] if path.suffix == ".json" else content.split("\n"):
        try:
            yield from values_in(json.loads(part))
        except ValueError:
            yield from part.split("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS)[:4])
    options = parser.parse_args()
    files = [it for path in options.paths for it in (path, *path.rglob("*")) if it.is_file()]
    texts = [text for path in files for text in texts_in(path)]
    found: Counter[str] = Counter()
    for text in texts:
        for kind in options.kinds:
            for start, stop in KINDS[kind](text):
                found[kind] += 1
                print(kind, repr(text[start:stop]), "after", repr(text[max(start - 40, 0) : start]))
    started = time.process_time()
    for text in texts:
        without_secrets(text)
    seconds, characters = time.process_time() - started, sum(map(len, texts))
    print(f"{len(texts):,} texts, {characters:,} characters: {found.total()} masks {dict(found)}")
    print(f"{characters / seconds / 1e6:.1f} million characters masked in a CPU second")


if __name__ == "__main__":
    main()

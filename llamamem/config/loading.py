"""Turns a YAML file or a dict into a `Config`, or says exactly what is wrong with it."""

import difflib
import os
import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llamamem.config.schema import Config, Section
from llamamem.errors import ConfigError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 10_000  # YAML aliases can expand a small file without bound.
MAX_DEPTH = 20
_ODD_SPACE = re.compile(r"[ \ufeff-]*(?:[\w.]+ ?:? ?)?[\xa0\u2007\u202f]")
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")


def load_config(source: ConfigSource = None) -> Config:
    """A `Config` from a YAML file's path, a dict, or nothing for the defaults."""
    if isinstance(source, Config):
        return source
    if not isinstance(source, str | os.PathLike):
        return _validate(source, "config")
    path = Path(source)
    content = _read_file(path)
    try:
        return _validate(_parse_yaml(content, path), os.fspath(source))
    except ConfigError as error:
        # Text copied from a web page has these. They look like spaces, but YAML reads them as text.
        lines = enumerate(content.decode(errors="replace").split("\n"), 1)
        number = next((number for number, line in lines if _ODD_SPACE.match(line)), None)
        if number is None:
            raise
        cause = f"{path}, line {number}: replace the no-break space with an ordinary one"
        raise ConfigError(f"{cause}\n{error}") from None


def _validate(data: object, origin: str) -> Config:
    if not isinstance(data, Mapping | None):
        raise ConfigError(f"{origin}: expected keys and values, got {type(data).__name__}")
    # A section whose keys are all commented out reads as null. For `llm`, null has a meaning.
    sections = _keys(Config)
    data = {
        k: v for k, v in (data or {}).items() if v is not None or k == "llm" or not sections.get(k)
    }
    try:
        return Config.model_validate(_expand(data, (), origin, iter(range(MAX_VALUES))))
    except ValidationError as error:
        problems = "\n".join(f"{origin}: {_describe(problem)}" for problem in error.errors())
        raise ConfigError(problems) from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would let the last one win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_file(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: a config is at most {MAX_FILE_BYTES:,} bytes")
    return content


def _parse_yaml(content: bytes, path: Path) -> object:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ConfigError(f"{path}, line {line}: {_yaml_problem(str(error.problem))}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}: byte {error.position} is not text; save it as UTF-8") from None
    except ValueError as error:
        raise ConfigError(
            f"{path}: {error}; put quotes around text that looks like a date"
        ) from None
    except RecursionError:
        raise ConfigError(f"{path}: nested more than {MAX_DEPTH} deep") from None


def _yaml_problem(problem: str) -> str:
    if re.search("undefined alias|the tag|tag handle", problem):  # These quote the value.
        return "put quotes around a value that starts with * or !"
    return f"{problem}; indent with spaces, not tabs" if "'\\t'" in problem else problem


def _expand(value: Any, path: tuple[object, ...], origin: str, allowance: Iterator[int]) -> Any:
    """Replace ${VAR} after parsing, so that a variable's value can never change the structure."""
    if next(allowance, None) is None or len(path) > MAX_DEPTH:
        raise ConfigError(f"{origin}: over {MAX_VALUES:,} values, or nested over {MAX_DEPTH} deep")

    def substitute(match: re.Match[str]) -> str:
        is_escaped, name, default = match.groups()
        if is_escaped:
            return match[0][1:]
        found = os.environ.get(name, default)
        if found is None:
            raise ConfigError(f"{origin}: {_dotted(path)}: the variable {name} is not set")
        return found or default or ""

    if isinstance(value, str):
        return _VARIABLE.sub(substitute, value)
    if isinstance(value, Mapping):
        return {k: _expand(v, (*path, k), origin, allowance) for k, v in value.items()}
    if isinstance(value, list):
        return [_expand(item, (*path, i), origin, allowance) for i, item in enumerate(value)]
    return value


def _describe(problem: ErrorDetails) -> str:
    key = _dotted(problem["loc"])
    if problem["type"] == "extra_forbidden":
        if ":" in key:  # What follows is its value, which may be a secret.
            return f"{key.partition(':')[0]}: put a space after the colon"
        if "." in str(problem["loc"][-1]):
            return f"unknown key {key}; nest the names instead of joining them with dots"
        return f"unknown key {key}; did you mean {_nearest_key(key)}?"
    if problem["type"] == "model_type":
        keys = [name.removeprefix(f"{key}.") for name in all_keys() if name.startswith(f"{key}.")]
        return f"{key}: expected keys such as {', '.join(keys[:3])}"
    if problem["type"] == "tuple_type":
        return f"{key}: should be a list, as in [first, second]"
    if problem["type"] == "path_type":
        return f"{key}: should be a path"
    text = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "literal_error":
        choices = re.findall(r"'(\w+)'", text)
        text += f"; did you mean {_nearest(str(problem['input']), choices)}?"
    return f"{key}: {text}"


def _nearest_key(key: str) -> str:
    """A misspelt neighbour, or else the same name in another section."""
    section, _, name = key.rpartition(".")
    neighbours = [k.rpartition(".")[2] for k in all_keys() if k.rpartition(".")[0] == section]
    elsewhere = [k for k in all_keys() if k.endswith(f".{name}")]
    if elsewhere and not difflib.get_close_matches(name, neighbours, cutoff=0.75):
        return elsewhere[0]
    return f"{section}.{_nearest(name, neighbours)}".removeprefix(".")


def _nearest(word: str, choices: list[str]) -> str:
    return difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0)[0]


def all_keys(section: type[Section] = Config) -> Iterator[str]:
    """The dotted name of every section and setting."""
    for name, subsection in _keys(section).items():
        yield name
        if subsection:
            yield from (f"{name}.{key}" for key in all_keys(subsection))


def _keys(section: type[Section]) -> dict[str, type[Section] | None]:
    def subsection(annotation: object) -> type[Section] | None:
        kinds = (annotation, *get_args(annotation))
        return next((k for k in kinds if isinstance(k, type) and issubclass(k, Section)), None)

    return {f.alias or name: subsection(f.annotation) for name, f in section.model_fields.items()}


def _dotted(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))

"""Makes functions into LlamaIndex tools whose schemas leave out what we fill in ourselves."""

import inspect
import re
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

from llama_index.core.tools import FunctionTool, ToolMetadata
from pydantic import PydanticUserError, create_model

from llamamem.errors import ConfigError

type Supplied = dict[str, Literal["Session", "CallId"]]

_SUPPLIED_TYPES: Supplied = {
    "llamamem.session.Session": "Session",
    "llamamem.agent.marks.CallId": "CallId",
}


def supplied_parameters(function: Callable[..., Any]) -> Supplied:
    """Those annotated with our `Session` or `CallId`, and a `session` that has no annotation."""
    namespace = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    supplied: Supplied = {}
    for name, parameter in _signature(function).parameters.items():
        if parameter.annotation is parameter.empty:
            if name == "session" and name not in getattr(function, "keywords", {}):
                supplied[name] = "Session"
            continue
        try:
            holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
            hint = typing.get_type_hints(holder, namespace)["it"]
        except NameError:  # It was imported for type checkers only.
            words = re.findall(r"\w+", str(parameter.annotation))
            kinds = [kind for kind in _SUPPLIED_TYPES.values() if kind in words]
        else:
            types = map(inspect.formatannotation, (hint, *typing.get_args(hint)))
            kinds = [_SUPPLIED_TYPES[it] for it in types if it in _SUPPLIED_TYPES]
        if kinds:
            supplied[name] = kinds[0]
    return supplied


def function_tool(function: Callable[..., Any], supplied: Supplied) -> FunctionTool:
    """A tool with the function's name, docstring and remaining parameters."""
    inner = getattr(function, "func", function)  # A partial has no name of its own.
    name = getattr(inner, "__name__", type(inner).__name__)
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise ConfigError(f"the tool {name} needs a name of up to 64 letters, digits, - and _")
    fixed = getattr(function, "keywords", {}) | dict.fromkeys(supplied)
    signature = _signature(function)
    if any(isinstance(it.annotation, ForwardRef) for it in signature.parameters.values()):
        function = partial(function)  # LlamaIndex would evaluate the annotation, and fail.
        vars(function).update(__signature__=signature, __doc__=inner.__doc__)
    try:
        made = FunctionTool.from_defaults(function, name, "", partial_params=fixed)
        shown = ", ".join(made.metadata.get_parameters_dict().get("properties", ()))
        made.metadata.description = f"{name}({shown})\n{inspect.getdoc(inner) or ''}".strip()
    except PydanticUserError as error:
        cause = error.message.splitlines()[0]
        raise ConfigError(f"the tool {name} has a parameter with no JSON schema: {cause}") from None
    return made


def without_parameters(tool: FunctionTool, hidden: Supplied) -> ToolMetadata:
    """A ready-made tool's metadata, with these parameters out of its schema and description."""
    metadata = tool.metadata
    if not hidden:
        return metadata
    fields = metadata.fn_schema.model_fields if metadata.fn_schema else {}
    shown: dict[str, Any] = {k: (f.annotation, f) for k, f in fields.items() if k not in hidden}
    description = metadata.description
    for name in hidden:
        parameter = str(_signature(tool.real_fn).parameters[name])
        description = re.sub(rf"{re.escape(parameter)}(, |(?=\)))", "", description, count=1)
    schema = create_model(metadata.get_name(), **shown)
    return replace(metadata, fn_schema=schema, description=description)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, annotation_format=Format.FORWARDREF)

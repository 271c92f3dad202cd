"""Maps a JSON object to the parameters of a function, by its type hints."""

from __future__ import annotations

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from ._serialization import dump_json
from ._value_codec import get_adapter

_ARGUMENTS_SECTION = re.compile(r"^(?:Args|Parameters):\n((?:[ \t]+.*\n?|\n)*)", re.MULTILINE)
_SECTION_ENTRY = re.compile(r"^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t]+.*)*)", re.MULTILINE)
_SPHINX_ENTRY = re.compile(r"^:param (?:.*? )?(\w+):(.*(?:\n[ \t]+.*)*)\n?", re.MULTILINE)
_SUBSCHEMA_MAPS = ("properties", "patternProperties", "$defs")
_LITERAL_KEYWORDS = ("default", "const", "enum", "examples")


def parse_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Splits off the descriptions of parameters, in Google or Sphinx style."""
    entries = _SPHINX_ENTRY.findall(docstring)
    if section := _ARGUMENTS_SECTION.search(docstring):
        entries += _SECTION_ENTRY.findall(inspect.cleandoc("\n" + section[1]))
    description = _SPHINX_ENTRY.sub("", _ARGUMENTS_SECTION.sub("", docstring))
    return description.strip(), {name: " ".join(text.split()) for name, text in entries}


def build_type_schema(annotation: type) -> dict[str, Any]:
    return simplify_schema(get_adapter(annotation).json_schema())


def simplify_schema(root: dict[str, Any]) -> dict[str, Any]:
    """Drops titles, and inlines each `$ref` that is not recursive: providers differ on both."""
    definitions = root.get("$defs", {})
    is_recursive = False

    def simplify_node(node: Any, ancestors: tuple[str, ...]) -> Any:
        nonlocal is_recursive
        if isinstance(node, list):
            return [simplify_node(item, ancestors) for item in node]
        if not isinstance(node, dict):
            return node
        result: dict[str, Any] = {}
        for keyword, value in node.items():
            if keyword == "$ref" and (name := value.rpartition("/")[2]) not in ancestors:
                result = simplify_node(definitions[name], (*ancestors, name)) | result
            elif keyword in _SUBSCHEMA_MAPS:
                result[keyword] = {
                    key: simplify_node(item, ancestors) for key, item in value.items()
                }
            elif keyword in _LITERAL_KEYWORDS:
                result[keyword] = value
            elif keyword not in ("title", "discriminator"):
                is_recursive |= keyword == "$ref"
                result[keyword] = simplify_node(value, ancestors)
        return result

    schema: dict[str, Any] = simplify_node({k: v for k, v in root.items() if k != "$defs"}, ())
    return schema | {"$defs": definitions} if is_recursive else schema


def _is_object_type(annotation: Any) -> bool:
    cls = typing.get_origin(annotation) or annotation
    return isinstance(cls, type) and (
        dataclasses.is_dataclass(cls) or issubclass(cls, BaseModel | Mapping)
    )


class Parameters:
    """The parameters of a tool, or those of a durable function after its context."""

    def __init__(self, function: Callable[..., object], *, skipped_count: int = 0) -> None:
        try:
            signature = inspect.signature(function, eval_str=True)
        except NameError as error:
            raise TypeError(f"cannot resolve the type hints of {function!r}: {error}") from None
        parameters = list(signature.parameters.values())[skipped_count:]
        self.signature = signature.replace(parameters=parameters)
        self.description, descriptions = parse_docstring(inspect.getdoc(function) or "")
        kinds = {parameter.kind: parameter for parameter in parameters}
        if Parameter.VAR_POSITIONAL in kinds:
            raise TypeError(f"{function!r} takes *args, which a JSON object cannot supply")
        self._extra_parameter = kinds.get(Parameter.VAR_KEYWORD)
        named = [parameter for parameter in parameters if parameter is not self._extra_parameter]
        # A parameter may have a name that pydantic reserves, so its name is only an alias.
        self._fields = {f"field_{index}": parameter for index, parameter in enumerate(named)}
        fields: dict[str, Any] = {}
        for field_name, parameter in self._fields.items():
            annotation = Any if parameter.annotation is Parameter.empty else parameter.annotation
            field = Field(alias=parameter.name)
            if parameter.name in descriptions:
                field = Field(alias=parameter.name, description=descriptions[parameter.name])
            default = ... if parameter.default is Parameter.empty else parameter.default
            fields[field_name] = (Annotated[annotation, field], default)
        config = ConfigDict(extra="allow" if self._extra_parameter else "forbid")
        self._model: type[BaseModel] = create_model("arguments", __config__=config, **fields)

    def build_schema(self) -> dict[str, Any]:
        return simplify_schema(self._model.model_json_schema())

    def bind_arguments(self, arguments: dict[str, Any]) -> inspect.BoundArguments:
        """Raises `pydantic.ValidationError`."""
        validated = self._model.model_validate_json(dump_json(arguments))
        bound = self.signature.bind_partial()
        for field_name, parameter in self._fields.items():
            has_own_default = not (
                parameter.default is Parameter.empty or isinstance(parameter.default, FieldInfo)
            )
            if parameter.name in arguments or not has_own_default:
                bound.arguments[parameter.name] = getattr(validated, field_name)
        if self._extra_parameter:
            bound.arguments[self._extra_parameter.name] = validated.model_extra
        bound.apply_defaults()
        return bound

    def bind_input(self, input: dict[str, Any]) -> inspect.BoundArguments:
        """As `bind_arguments`. A sole required parameter also takes the task, or a whole object."""
        required = [p for p in self._fields.values() if p.default is Parameter.empty]
        if len(required) == 1 and required[0].name not in input:
            if _is_object_type(required[0].annotation):
                input = {required[0].name: input}
            elif input.keys() == {"task"}:
                input = {required[0].name: input["task"]}
        return self.bind_arguments(input)

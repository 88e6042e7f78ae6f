"""A Protobuf schema: compiled from the text of a .proto file, or derived from a table's columns."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl
import ptars
from google.protobuf import descriptor_pb2, descriptor_pool
from google.type import date_pb2

from rsqldb_engine.formats.protobuf import MESSAGE_OPTION, SCHEMA_OPTION
from rsqldb_engine.formats.protocols import FormatError
from rsqldb_engine.formats.text.types import instance

FileDescriptor = Any
Descriptor = Any

_MAIN = "schema.proto"
_META_OPTIONS = {"File": "file", "Message": "message", "Field": "field", "Enum": "enum", "EnumValue": "enum_value"}
_REGISTRY_FILES = {
    "confluent/type/decimal.proto": """syntax = "proto3"; package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
    "confluent/meta.proto": """syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3;
            repeated Rule rules = 4; }"""
    + "".join(
        f"extend google.protobuf.{of}Options {{ Meta {name}_meta = 1088; }}" for of, name in _META_OPTIONS.items()
    ),
}
"""Kafka Connect's schemas import these without a reference."""
_COMPILE_TIMEOUT_S = 60
_CONVERSION = ptars.PtarsConfig(
    timestamp_unit="us",
    duration_unit="us",
    enum_repr="string",
    list_value_nullable=True,
    map_value_nullable=True,
    use_large_string=True,
    use_large_binary=True,
)
_TYPE_NAMES: dict[type[pl.DataType], str] = {
    pl.Boolean: "bool",
    **dict.fromkeys((pl.Int8, pl.Int16, pl.Int32), "int32"),
    pl.Int64: "int64",
    pl.Float32: "float",
    pl.Float64: "double",
    **dict.fromkeys((pl.String, pl.Decimal), "string"),
    pl.Binary: "bytes",
    pl.Date: "google.type.Date",
    pl.Time: "google.type.TimeOfDay",
    pl.Datetime: "google.protobuf.Timestamp",
    pl.Duration: "google.protobuf.Duration",
}


@lru_cache(maxsize=64)
def compile_schema(text: str, imports: tuple[tuple[str, str], ...] = ()) -> FileDescriptor:
    """It may import the given files, Google's well-known and common types, and those that a registry has built in."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (*_REGISTRY_FILES.items(), *imports, (_MAIN, text)):
            if PurePosixPath(name).is_absolute() or ".." in name or "\0" in name or not name.endswith(".proto"):
                raise FormatError(f"The Protobuf schema imports '{name}', which is no relative path of a .proto file.")
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(content, encoding="utf-8")
        # In a process of its own, as protoc writes its errors straight to the standard error.
        command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-Igoogle/type={Path(date_pb2.__file__).parent}"]
        command += ["--include_imports", "--descriptor_set_out=compiled", _MAIN]
        done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=_COMPILE_TIMEOUT_S)
        if done.returncode:
            reason = next((line for line in done.stderr.splitlines() if re.match(r"\S+\.proto:", line)), done.stderr)
            reason = reason.replace(f"{_MAIN}:", "line ")
            raise FormatError(f"The Protobuf schema is not valid: {reason}")
        compiled = descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "compiled").read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for file in compiled.file:
        pool.Add(file)
    return pool.FindFileByName(_MAIN)


def messages_of(file: FileDescriptor) -> dict[tuple[int, ...], Descriptor]:
    """Each message type, by its position in the file and then in the types that enclose it."""

    def within(types: list[Descriptor], path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Descriptor]]:
        for position, message in enumerate(types):
            yield (*path, position), message
            yield from within(list(message.nested_types), (*path, position))

    return dict(within(list(file.message_types_by_name.values()), ()))


def table_message(
    options: Mapping[str, str], columns: Mapping[str, pl.DataType]
) -> tuple[str, tuple[int, ...], Descriptor]:
    """The table's schema, and the position and type of its message: the named one, or else the first."""
    if "path" in options:
        raise FormatError("The format 'protobuf' is for the messages of topics. For files, use 'parquet'.")
    text = options[SCHEMA_OPTION] if SCHEMA_OPTION in options else derive(columns)
    messages = messages_of(compile_schema(text))
    # Flink names the Java class, which may have a package and an outer class of its own.
    wanted = "." + options.get(MESSAGE_OPTION, "").replace("$", ".")
    names = {path: message.full_name.removeprefix(f"{message.file.package}.") for path, message in messages.items()}
    fitting = [path for path, name in names.items() if wanted == "." or wanted.endswith(f".{name}")]
    if not fitting:
        known = ", ".join(names.values()) or "none"
        raise FormatError(f"'{SCHEMA_OPTION}' has no message '{wanted[1:]}'; it has {known}.")
    path = fitting[0] if wanted == "." else max(fitting, key=len)
    return text, path, messages[path]


def converter(message: Descriptor) -> Any:
    return ptars.HandlerPool([message.file], _CONVERSION).get_for_message(message)


def derive(columns: Mapping[str, pl.DataType]) -> str:
    """A message whose fields are the columns, numbered in their order."""

    def message(name: str, fields: Mapping[str, Any]) -> str:
        nested: list[str] = []
        lines = []

        def single(field: str, given: Any) -> str:
            dtype = instance(given)
            if isinstance(dtype, pl.Struct):
                nested.append(message(inner := f"{name}_{len(nested) + 1}", dtype.to_schema()))
                return inner
            if type(dtype) not in _TYPE_NAMES:
                raise FormatError(f"Protobuf has no type for the column {field}: an array or map cannot hold another.")
            return _TYPE_NAMES[type(dtype)]

        for number, (field, dtype) in enumerate(fields.items(), 1):
            if not (field.isascii() and field.isidentifier()):
                raise FormatError(f"A Protobuf field cannot have the name of the column {field}.")
            if isinstance(dtype, pl.List):
                kind = f"repeated {single(field, dtype.inner)}"
            elif isinstance(dtype, pl.Map):
                kind = f"map<{single(field, dtype.key)}, {single(field, dtype.value)}>"
            else:
                kind = f"optional {single(field, dtype)}"
            lines.append(f"{kind} {field} = {number};")
        return "\n".join([f"message {name} {{", *nested, *lines, "}"])

    body = message("Row", columns)
    used = [name for name in _TYPE_NAMES.values() if "." in name and name in body]
    imports = (f'import "{name.lower().replace(".", "/")}.proto";' for name in used)
    return "\n".join(['syntax = "proto3";', *imports, body, ""])

"""The interfaces of decoders and encoders. `rsqldb_engine.formats.registry` builds them from a table's options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import polars as pl

from rsqldb_engine.core.errors import JobError
from rsqldb_storage.messages import Messages, Values

MAX_MESSAGE_BYTES = 16 << 20
MAX_NESTING = 500
UNSTATED_PRECISION = -1


class FormatError(JobError):
    """A format's or a connector's options are wrong, or a whole input cannot be read with them."""


@dataclass(frozen=True)
class Field:
    """One column to decode."""

    name: str
    """As the table declares it. Messages may spell it in any letter case."""
    column: str
    """The engine's name for it."""
    dtype: pl.DataType
    precision: int | None = None
    """The digits after the second that its times were declared with, or `UNSTATED_PRECISION`. None: not known."""


@dataclass(frozen=True)
class DecodeOptions:
    """What to decode."""

    fields: tuple[Field, ...]
    """The wanted fields alone. There may be none."""
    declared: tuple[str, ...] = ()
    """The names of all the table's physical columns, in order, by which CSV finds its header or does without."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The table's options. A format looks at its own."""
    zone: str = "UTC"
    key: tuple[str, ...] = ()
    """The names of the primary key's fields, which makes the messages upserts."""
    deleted: str | None = None
    """For upserts and changelogs, the name of a Boolean column that marks the rows which a message retracts."""
    declared_types: tuple[pl.DataType, ...] = ()
    """The types of `declared`, by which CSV tells a header from data."""
    metadata: tuple[Field, ...] = ()
    """Columns that the format itself offers, such as a change event's time. A field's name is the metadata's key."""
    first_messages: Callable[[], Values] | None = None
    """Reads the oldest message of each of the topic's shards, the oldest first."""

    @property
    def types(self) -> dict[str, pl.DataType]:
        known = {each.name: each.dtype for each in self.fields} | dict(
            zip(self.declared, self.declared_types, strict=False)
        )
        return {name: known.get(name, pl.String()) for name in self.names}

    @property
    def names(self) -> tuple[str, ...]:
        return self.declared or tuple(each.name for each in self.fields)

    def key_fields(self) -> list[Field]:
        """Those of the wanted fields that make up the key. Whoever asks for deletes must want them all."""
        return [each for name in self.key for each in self.fields if each.name == name]


@dataclass(frozen=True)
class EncodeOptions:
    """What to encode."""

    columns: Mapping[str, pl.DataType]
    """By the user's names, in order. A frame may have others, which are not written."""
    options: Mapping[str, str] = field(default_factory=dict)
    zone: str = "UTC"
    updating: bool = False
    """Frames have `WEIGHT`."""
    key: tuple[str, ...] | None = None
    """Columns that no two rows share at a time, which become the message's key. Empty: there is at most one row."""
    for_people: bool = False
    """A result to look at: instants are shown in local time, with no offset."""
    hidden_key: Mapping[str, pl.DataType] = field(default_factory=dict)
    """Columns of `key` that are not among `columns`."""

    @property
    def shown_zone(self) -> str | None:
        """The zone for `to_text`. Stored instants are in UTC, so that they read back the same in any session."""
        return self.zone if self.for_people else None


@dataclass(frozen=True)
class Decoded:
    """A decoder's result: the rows, and the messages that failed."""

    frame: pl.DataFrame
    """Each field under its `column`, then `deleted` if it was asked for and the metadata, in the messages' order."""
    index: pl.Series | None = None
    """Int64: each row's message, ascending. None where each message gave exactly one row."""
    errors: pl.DataFrame | None = None
    """`INDEX` and `REASON` of the messages that could not be decoded, ascending. None where there is none."""


@dataclass(frozen=True)
class Encoded:
    """An encoder's result: the messages, and the rows that failed."""

    messages: Messages
    """Values, and keys where the rows have one."""
    rows: pl.Series | None = None
    """The frame's row that each message came from, to fetch its metadata. None where each row gave one, in order."""
    errors: pl.Series | None = None
    """For each message null, or why its row does not fit the format's schema: it must then be set aside."""


class Decoder(Protocol):
    """Decodes messages to rows.

    It is stateless, so threads may share it, and a message's rows never depend on its batch.
    """

    def decode(self, values: Values, keys: Values | None = None) -> Decoded: ...


class Encoder(Protocol):
    def encode(self, frame: pl.DataFrame) -> Encoded:
        """Deterministic, and never fails on a row."""

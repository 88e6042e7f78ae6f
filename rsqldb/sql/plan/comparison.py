"""Comparing the plans of a job before and after a change, whatever numbers their columns have."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from rsqldb.common.serde import CLASS, STORED_FORMS, to_plain
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.expressions import Column
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.plan import nodes
from rsqldb.sql.plan.graph import Sinks, nodes_of, with_inputs
from rsqldb.sql.plan.properties.changes import is_updating
from rsqldb.sql.plan.state import state_of
from rsqldb.sql.plan.stored import nodes_to_plain, outputs_from_plain

_COLUMN = STORED_FORMS[Column].tag
_NO_INPUT = nodes.Node()


class _DifferenceError(Exception):
    pass


class _Matcher:
    """Pairs the columns of a new plan with those of an old one. Its methods raise at the first difference."""

    def __init__(self) -> None:
        self.old_ids: dict[int, int] = {}
        self._new_ids: dict[int, int] = {}
        self._seen: set[tuple[nodes.Node, nodes.Node]] = set()

    def values(self, old: Any, new: Any) -> None:
        self._plain(to_plain(old), to_plain(new))

    def node(self, old: nodes.Node, new: nodes.Node) -> None:
        """Without its inputs. Of a scanned table, only what the scan reads counts."""
        if isinstance(old, nodes.Scan) and isinstance(new, nodes.Scan):
            _require(_identity(old.table) == _identity(new.table))
            new = replace(new, table=old.table)
        self.values(*(with_inputs(node, [_NO_INPUT] * len(node.inputs)) for node in (old, new)))

    def tree(self, old: nodes.Node, new: nodes.Node, stop: Callable[[nodes.Node], object] = lambda node: False) -> None:
        if (old, new) in self._seen:
            return
        self._seen.add((old, new))
        _require(type(old) is type(new) and len(old.inputs) == len(new.inputs))
        if stop(new):
            for column in new.columns:
                self._pair(column.id, column.id)
            return
        for inputs in zip(old.inputs, new.inputs, strict=True):
            self.tree(*inputs, stop)
        self.node(old, new)

    def _plain(self, old: Any, new: Any) -> None:
        if isinstance(old, dict) and isinstance(new, dict):
            if old[CLASS] == new[CLASS] == _COLUMN:
                _require(old["type"] == new["type"])
                return self._pair(old["id"], new["id"])
            _require(old.keys() == new.keys())
            old, new = list(old.values()), [new[key] for key in old]
        if isinstance(old, list) and isinstance(new, list):
            _require(len(old) == len(new))
            for parts in zip(old, new, strict=True):
                self._plain(*parts)
            return None
        return _require(old == new)

    def _pair(self, old_id: int, new_id: int) -> None:
        _require(
            self.old_ids.setdefault(new_id, old_id) == old_id and self._new_ids.setdefault(old_id, new_id) == new_id
        )


def compute_the_same(old: Sinks, new: Sinks) -> bool:
    """They may read tables whose other columns differ."""
    return len(old) == len(new) and _are_alike(zip(old, new, strict=True))


def read_the_same(old: Sinks, new: Sinks) -> bool:
    """Whether each source of one can go on from the position of the other's."""
    return [_location(scan.table) for scan in _scans(old)] == [_location(scan.table) for scan in _scans(new)]


def on_the_same_state(old: Sinks, new: Sinks) -> Sinks | None:
    """The new plan, with its columns numbered as the old one's state has them. None if it cannot use that state.

    It can where the two differ only after their last stateful operators, or in the filters and projections of rows
    that only append.
    """
    matcher, before, after = _Matcher(), _skeleton(old), _skeleton(new)
    try:
        _require(len(before) == len(after) and read_the_same(old, new))
        _require([_identity(scan.table) for scan in _scans(old)] == [_identity(scan.table) for scan in _scans(new)])
        for one, other in zip(before, after, strict=True):
            _require(type(one) is type(other) and _places(one, before) == _places(other, after))
            _match_in_skeleton(matcher, one, other)
        for one, other in zip(before, after, strict=True):
            if isinstance(one, nodes.Aggregate) and isinstance(other, nodes.Aggregate):
                for keys in zip(one.keys, other.keys, strict=True):  # Groups of one column are not those of another.
                    names = _field_name(keys[0], old), _field_name(keys[1], new)
                    _require(None in names or names[0] == names[1])
    except _DifferenceError:
        return None
    first_free = max(matcher.old_ids.values(), default=0) + 1
    return outputs_from_plain(_renumbered(nodes_to_plain(new), lambda id_: matcher.old_ids.get(id_, first_free + id_)))


def differ_before_state(old: Sinks, new: Sinks) -> bool:
    """For plans on the same state."""
    return not _are_alike(zip(filter(state_of, nodes_of(old)), filter(state_of, nodes_of(new)), strict=True))


def differ_after_state(old: nodes.Sink, new: nodes.Sink) -> bool:
    """For sinks of plans on the same state: whether they make different rows of it."""
    return not _are_alike([(old, new)], stop=state_of)


def has_result_in_state(sink: nodes.Sink) -> bool:
    """Whether the sink's present rows can be computed from the job's state alone."""
    node = sink.input
    while isinstance(node, nodes.Filter | nodes.Project):
        node = node.input
    return isinstance(node, nodes.Aggregate) and node.closing is None and node.windowing is None


def _are_alike(
    pairs: Iterable[tuple[nodes.Node, nodes.Node]], stop: Callable[[nodes.Node], object] = lambda node: False
) -> bool:
    matcher = _Matcher()
    try:
        for old, new in pairs:
            matcher.tree(old, new, stop)
    except _DifferenceError:
        return False
    return True


def _match_in_skeleton(matcher: _Matcher, old: nodes.Node, new: nodes.Node) -> None:
    if isinstance(old, nodes.Scan) and isinstance(new, nodes.Scan):
        _require(old.looked_up == new.looked_up and (old.event_time is None) == (new.event_time is None))
        _require(old.table.watermark == new.table.watermark)
    elif isinstance(old, nodes.ChangelogNormalize) or any(_reads_changes(node) for node in old.inputs):
        matcher.tree(old, new)
    else:
        matcher.node(old, new)
        if not isinstance(old, nodes.Aggregate):  # The others keep whole rows.
            for one, other in zip(old.inputs, new.inputs, strict=True):
                matcher.values(one.columns, other.columns)


def _reads_changes(node: nodes.Node) -> bool:
    """Whether its rows are the raw messages of an updating table, which only look as if they append."""
    while isinstance(node, nodes.Filter | nodes.Project):
        node = node.input
    return isinstance(node, nodes.Scan) and node.deleted is not None


def _skeleton(outputs: Sinks) -> list[nodes.Node]:
    """The nodes that decide what the state means."""
    below_state = set(nodes_of(filter(state_of, nodes_of(outputs))))
    return [node for node in nodes_of(outputs) if node in below_state and not _may_change(node)]


def _may_change(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Filter | nodes.Project) and not is_updating(node)


def _places(node: nodes.Node, skeleton: list[nodes.Node]) -> list[int]:
    def beneath(source: nodes.Node) -> nodes.Node:
        return beneath(source.inputs[0]) if _may_change(source) else source

    return [skeleton.index(beneath(source)) for source in node.inputs]


def _scans(outputs: Sinks) -> Iterator[nodes.Scan]:
    return (node for node in nodes_of(outputs) if isinstance(node, nodes.Scan))


def _field_name(column: Column, outputs: Sinks) -> str | None:
    return next((field.name for scan in _scans(outputs) for each, field in scan.fields if each == column), None)


def _location(table: Table) -> tuple[str | None, str | None]:
    return descriptor_of(table).topic(table), None if table.view_key is not None else table.storage


def _identity(table: Table) -> object:
    options = dict(descriptor_of(table).identity_options(table))
    return descriptor_of(table).location(table), options, table.primary_key, table.changelog


def _renumbered(plain: Any, number: Callable[[int], int]) -> Any:
    if isinstance(plain, list):
        return [_renumbered(part, number) for part in plain]
    if not isinstance(plain, dict):
        return plain
    if plain[CLASS] == _COLUMN:
        return {**plain, "id": number(plain["id"])}
    return {key: _renumbered(part, number) for key, part in plain.items()}


def _require(holds: bool) -> None:
    if not holds:
        raise _DifferenceError

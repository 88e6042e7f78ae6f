"""Fills in the long values that PostgreSQL leaves out of an update which did not change them.

Each comes from the row's version before: in the same batch, or else in the topic. Where neither has it, the source is
asked for its present value, which any later change of it in the log then sets right.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from rsqldb.connectors.cdc.log import BEFORE, UPSERT, Changes
from rsqldb.connectors.cdc.topic import ChangeTopic, Layout, keys_of, tags_of
from rsqldb.connectors.databases.client import Comparison, DatabaseClient
from rsqldb.connectors.databases.schema import RemoteTable
from rsqldb.connectors.databases.text_rows import NULL, UNCHANGED, Cells, join_cells
from rsqldb_storage.common.values import Integers
from rsqldb_storage.messages import Messages, Values

_KEY, _ROW = "key", "row"


def fill_unchanged(
    changes: Changes,
    table_number: int,
    layout: Layout,
    topic: ChangeTopic,
    latest_rows: Callable[[pl.Series], Messages],
    client: DatabaseClient,
    *,
    is_consistent: bool,
) -> Values:
    """Until the topic `is_consistent`, the row that it has under an old key may be a later one that took that key."""
    width = len(layout.remote.columns)
    cells = _frame(Cells(changes.rows, width), layout, layout)
    has_before = pl.Series(np.roll(changes.kinds == BEFORE, 1))
    before = pl.all().shift(1)
    cells = cells.select(
        pl.when(has_before & (pl.all() == UNCHANGED) & (before != NULL)).then(before).otherwise(pl.all())
    )
    keys = pl.Series(_KEY, keys_of(table_number, layout, Cells(join_cells(cells), width)).to_arrow())
    old_keys = keys.shift(1).zip_with(has_before, keys)
    is_lacking = _lacks_values(cells) & pl.Series(changes.kinds == UPSERT)
    may_inherit = is_lacking if is_consistent else is_lacking & (old_keys == keys)

    asking = old_keys.to_frame().with_row_index(_ROW).filter(may_inherit)
    versions = keys.to_frame().with_row_index("version").filter(pl.Series(changes.kinds == UPSERT))
    asking = asking.join_asof(
        versions, left_on=_ROW, right_on="version", by=_KEY, allow_exact_matches=False, check_sortedness=False
    )
    stored_keys, stored = _stored(latest_rows(asking.filter(pl.col("version").is_null())[_KEY].unique()), layout, topic)
    asking = asking.join(stored_keys.to_frame().with_row_index("stored", cells.height), on=_KEY, how="left")
    earlier = np.arange(cells.height + stored.height)
    earlier[asking[_ROW].to_numpy()] = asking.select(pl.coalesce("version", "stored", _ROW)).to_series().to_numpy()
    cells = pl.DataFrame([_inherited(column, earlier) for column in pl.concat([cells, stored])]).head(cells.height)

    if (is_lacking := is_lacking & _lacks_values(cells)).any():
        cells = _with_present_values(cells, keys, is_lacking, table_number, layout, client)
    return join_cells(cells)


def _frame(cells: Cells, own: Layout, wanted: Layout) -> pl.DataFrame:
    """The escaped cells, in the wanted layout's columns."""
    places = (own.place_of(column.name) for column in wanted.remote.columns)
    unknown = pl.repeat(UNCHANGED, len(cells), eager=True)
    return pl.DataFrame(
        {str(at): unknown if place is None else cells.escaped(place) for at, place in enumerate(places)}
    )


def _lacks_values(cells: pl.DataFrame) -> pl.Series:
    return cells.select(pl.any_horizontal(pl.all() == UNCHANGED)).to_series()


def _stored(messages: Messages, layout: Layout, topic: ChangeTopic) -> tuple[pl.Series, pl.DataFrame]:
    keys = [pl.Series(_KEY, dtype=pl.Binary)]
    frames = [pl.DataFrame(schema={str(at): pl.String for at in range(len(layout.remote.columns))})]
    tags = np.where(messages.values.is_missing(), 0, tags_of(messages))
    for number in np.unique(tags[tags > 0]).tolist():
        part, own = messages.filter(tags == number), topic.layout(number)
        assert part.keys is not None
        keys.append(pl.Series(_KEY, part.keys.to_arrow()))
        frames.append(_frame(Cells(part.values, len(own.remote.columns)), own, layout))
    return pl.concat(keys), pl.concat(frames)


def _inherited(column: pl.Series, earlier: Integers) -> pl.Series:
    """Follows each unchanged cell back through the row's versions, doubling the stride."""
    source = np.where((column == UNCHANGED).to_numpy(), earlier, np.arange(len(column)))
    while not np.array_equal(further := source[source], source):
        source = further
    return column.gather(source)


def _with_present_values(
    cells: pl.DataFrame,
    keys: pl.Series,
    is_lacking: pl.Series,
    table_number: int,
    layout: Layout,
    client: DatabaseClient,
) -> pl.DataFrame:
    """A row that the source no longer has is deleted or moved later in the log. Its cells stay as they are."""
    remote, width = layout.remote, cells.width
    lacking = Cells(join_cells(cells.filter(is_lacking)), width)
    wanted = pl.DataFrame({name: lacking.text(layout.place_of(name) or 0) for name in remote.key}).unique()
    # The source may have dropped a column or the table since.
    present = client.describe(remote.schema, remote.name)
    if present is None or present.id != remote.id or not all(map(present.find, remote.key)):
        return cells
    columns = tuple(column for column in remote.columns if column in present.columns)
    own = Layout(0, layout.table, RemoteTable(remote.schema, remote.name, columns, remote.key))
    rows = Values.concat(
        list(client.select(remote, columns, [Comparison(remote.columns_named(remote.key), "in", wanted)]))
    )
    found = Cells(rows, len(columns))
    by_key = _frame(found, own, layout).with_columns(pl.Series(_KEY, keys_of(table_number, own, found).to_arrow()))
    values = keys.to_frame().join(by_key.unique(_KEY), on=_KEY, how="left", maintain_order="left")
    return pl.DataFrame([values[cell.name].fill_null(UNCHANGED).zip_with(cell == UNCHANGED, cell) for cell in cells])

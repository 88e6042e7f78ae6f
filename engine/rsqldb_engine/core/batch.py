"""Batches, which flow between operators, and their hidden columns.

A batch is a Polars frame. An append-only stream's batches hold rows in their order of arrival. An updating stream's
batches also have a `WEIGHT` column, +1 for a row that is added and -1 for one that is retracted, and obey one rule: **a
step retracts only rows that earlier steps added.** So an operator may always apply a batch's retractions first, and
then its additions in order.

Columns carry generated names. Those that start with an underscore are the engine's own.
"""

import numpy as np
import polars as pl

# Polars binds numpy at its first use, and fails if two threads get there at once, as do jobs that resume together.
pl.Series(np.zeros(0))

WEIGHT = "_weight"
WEIGHT_TYPE = pl.Int8

ORIGIN = "_origin"
"""Int64: which message of this step a row came from, so that a reject can show it. Sources attach it on request, and
stateless operators pass it on where they find it. It means nothing in a later step, so stateful operators drop it."""

SHARD_WATERMARK = "_shard_watermark"
"""Int64: the watermark of the row's own shard just before the row, by which its lateness is judged. Sources attach it
on request. Stateless operators and the lookup join's probe side pass it on where they find it; all others drop it."""

TIMESTAMP = pl.Datetime("us")
INSTANT = pl.Datetime("us", "UTC")

WRITE_SEQUENCE = "_write_sequence"
"""Int64, in the messages of a table with a primary key on several shards: it rises in the order of writing."""

INDEX = "_index"
"""Int64: the index of a message among those that were decoded together, from 0."""

ORIGIN_INDEX_BITS = 40
"""An origin is the source's rank above this many bits of the message's number."""

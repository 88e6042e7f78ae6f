"""The interface of an operator."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import polars as pl

from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.distribution import Distribution

if TYPE_CHECKING:
    from rsqldb_engine.state.scope import StateScope


class Operator:
    """Turns changes of its inputs into changes of its output, deterministically, at a cost that follows the batch.

    All that it remembers between steps lives in the state that it names in `open`.
    """

    watermark_inputs: Sequence[int] | None = None
    """The inputs whose lowest watermark is the operator's own; by default, all of them."""

    is_finished = False
    """It will never output a row again, so its input need not be computed."""

    def open(self, state: "StateScope") -> None:
        """Declares the operator's state, which comes back as the last checkpoint had it."""

    def required_distribution(self) -> Distribution:
        """How its input must be partitioned among workers. It is called before `open`."""
        raise NotImplementedError

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        """Processes this step's batch of each input. At least one has rows; the others are None.

        A large step brings several batches. If the output would exceed `step.piece_bytes`, an operator hands its input
        back with `step.defer`. That must depend on the rows alone, so that a replay gives the same pieces.
        """
        raise NotImplementedError

    def on_watermark(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        """Closes what the watermark or the clock has passed. Called in every step, after `process_batch`.

        What it returns follows what `process_batch` returned, as one batch. See also `step.has_more`.
        """
        return None

    def current_rows(self, step: Step) -> Iterator[pl.DataFrame]:
        """Its whole output so far, as insertions. Only some operators can tell that from their state."""
        raise NotImplementedError

    def wake_at_us(self) -> int | None:
        """The processing time at which a step is due even if no input comes."""
        return None

    def latest_timer_us(self) -> int | None:
        """The least watermark that would write or free all that waits on time here. None if nothing does.

        For processing time it is `NO_WATERMARK`. After `END_OF_TIME`, a job that gets more input goes on from a
        watermark no lower than this was just before, so an operator must not remember `END_OF_TIME`.
        """
        return None

"""The automaton: a kernel that searches sorted rows for a pattern's matches, by backtracking.

An *attempt* tries to match from one row on. If it meets a condition that the stack machine cannot decide, it guesses
that the condition holds, and its path is given out as a *probe*. The caller computes the guessed conditions of all
probes together, and calls again with the verdicts.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from rsqldb_engine.core.arrays import Indices, Mask
from rsqldb_engine.kernels import Out, kernel, subroutine
from rsqldb_engine.operators.patterns.pattern import INSTRUCTION_WORDS, NOWHERE, Move
from rsqldb_engine.operators.patterns.predicates import UNKNOWN, Mapped, Operands, map_row, run
from rsqldb_engine.state.hashing import mixed

MAX_MATCH_ROWS = 1_000_000
MAX_ATTEMPT_STEPS = 200_000_000
PAST_LAST_ROW, TO_NEXT_ROW, TO_FIRST, TO_LAST = range(4)
RECORD_WORDS = 3
_LEAST_GUESSES = 4

Program = tuple[Indices, Indices, Indices, Indices, int, int]
"""The pattern; the conditions' code, and where each variable's starts; the aggregates; the skip, and its variable."""

Rows = tuple[Indices, Indices, int, int, bool]
"""Each partition's end; the rows' times; the longest that a match may last, or 0; the time before which no more rows
come; and whether to match as if none came at all."""

Progress = tuple[Out[Indices], Out[Indices], Out[Mask], Out[Indices]]
"""For each partition: its next attempt, its first attempt that reached the end, and whether it is done. For each row: a
verdict that says why its condition failed, or 0."""

Verdicts = tuple[Indices, Indices, Indices]
"""Sorted starts, the hashes of paths from them, and the verdicts on their last rows: 1, 0, or below 0 for a failure."""

Scratch = tuple[Out[Indices], Out[Indices], Out[NDArray[np.int32]]]
"""The machine's stack, the choices to go back to, and the states that are known to fail."""

Paths = tuple[Out[Indices], Out[Indices], Out[Indices], Out[Mask]]
"""Records of a start, a length and whether it is a probe; and for each row its variable, its hash and whether that was
a guess."""


class Outcome(IntEnum):
    FAILED = 0
    MATCHED = 1
    OPEN = 2
    """It depends on rows to come."""
    TOO_LONG = 3
    TOO_SLOW = 4


@subroutine
def _verdict(verdicts: Verdicts, start: int, path: int) -> int:
    starts, paths, values = verdicts
    low, high = 0, len(starts)
    while low < high:
        middle = (low + high) >> 1
        if starts[middle] < start or (starts[middle] == start and paths[middle] < path):
            low = middle + 1
        else:
            high = middle
    return int(values[low]) if low < len(starts) and starts[low] == start and paths[low] == path else UNKNOWN


@subroutine
def _next_start(start: int, skip: int, variable: int, mapped: Mapped) -> int:
    """A skip to a variable that has no row goes past the match, and one to the match's first row to the next."""
    counts, rows, _, _, length = mapped
    if skip == TO_NEXT_ROW:
        return start + 1
    if skip == PAST_LAST_ROW or not counts[variable]:
        return start + int(counts[-1])
    return max(int(rows[variable * length + (counts[variable] - 1 if skip == TO_LAST else 0)]), start + 1)


@kernel
def search(
    program: Program,
    rows: Rows,
    operands: Operands,
    verdicts: Verdicts,
    progress: Progress,
    mapped: Mapped,
    scratch: Scratch,
    paths: Paths,
) -> tuple[int, int]:
    """Goes on until all partitions are done or need verdicts, or `paths` is full.

    Returns the number of records, and the outcome of an attempt that passed a limit, or 0.
    """
    moves, code, entries, aggregates, skip, skip_variable = program
    ends, times, within_us, threshold_us, as_if_ended = rows
    cursors, first_open, is_done, failures = progress
    stack, choices, visited = scratch
    records, variables, hashes, guessed = paths
    counts, length = mapped[0], mapped[4]
    height, everything = len(times), len(counts) - 1
    record, used, epoch = 0, 0, 1
    visited[:] = 0
    for partition in range(len(ends)):
        start, end, needs_verdicts = cursors[partition], ends[partition], False
        while start < end and not is_done[partition]:
            if used + length > len(variables):
                return record // RECORD_WORDS, 0
            counts[:] = 0
            place, choice, guesses, steps, reached_end = 0, 0, 0, 0, False
            outcome = Outcome.FAILED
            while True:
                at, depth, steps = place * INSTRUCTION_WORDS, counts[everything], steps + 1
                move, first, second, slot, row = moves[at], moves[at + 1], moves[at + 2], moves[at + 3], start + depth
                if steps > MAX_ATTEMPT_STEPS or choice == len(choices):
                    return 0, Outcome.TOO_SLOW.value
                place += 1
                if len(visited) and slot != NOWHERE and row < end:
                    if visited[slot * height + row] == epoch:
                        place = NOWHERE
                    visited[slot * height + row] = epoch
                if place == NOWHERE:
                    pass
                elif move == Move.ACCEPT:
                    outcome = Outcome.MATCHED
                    break
                elif move != Move.TAKE:
                    if move == Move.SPLIT:
                        choices[choice], choices[choice + 1], choice = second, depth, choice + 2
                    place = first
                elif row == end:
                    place, reached_end = second, True
                    if not (as_if_ended or (within_us and threshold_us - times[start] >= within_us)):
                        outcome = Outcome.OPEN
                        break
                elif within_us and times[row] - times[start] >= within_us:
                    place = second
                else:
                    if depth == MAX_MATCH_ROWS:
                        return 0, Outcome.TOO_LONG.value
                    map_row(row, first, aggregates, operands, mapped)
                    path = mixed((hashes[used + depth - 1] if depth else 0) + first + 1)
                    verdict = run(code, entries[first], entries[first + 1], operands, mapped, stack)
                    if verdict == UNKNOWN:
                        verdict = _verdict(verdicts, start, path)
                    variables[used + depth], hashes[used + depth] = first, path
                    guessed[used + depth] = verdict == UNKNOWN
                    if verdict == UNKNOWN:
                        guesses += 1
                        if guesses >= max(_LEAST_GUESSES, (depth + 1) // 2):
                            break
                    elif verdict <= 0:
                        place = second
                        counts[first] -= 1
                        counts[everything] -= 1
                        if verdict and not (guesses or needs_verdicts):
                            failures[row] = verdict
                if place == NOWHERE:
                    if guesses or not choice:
                        break
                    choice -= 2
                    place = choices[choice]
                    while counts[everything] > choices[choice + 1]:
                        counts[everything] -= 1
                        counts[variables[used + counts[everything]]] -= 1
            if guesses or (outcome == Outcome.MATCHED and not needs_verdicts):
                records[record], records[record + 1], records[record + 2] = start, counts[everything], guesses
                record, used = record + RECORD_WORDS, used + counts[everything]
            needs_verdicts = needs_verdicts or guesses > 0
            if reached_end and not needs_verdicts:
                first_open[partition] = min(first_open[partition], start)
            if guesses or within_us or outcome != Outcome.FAILED:
                epoch += 1
            if outcome == Outcome.OPEN and not guesses:
                break
            is_match = outcome == Outcome.MATCHED and not guesses
            start = _next_start(start, skip, skip_variable, mapped) if is_match else start + 1
            if not needs_verdicts:
                cursors[partition] = start
        is_done[partition] = not needs_verdicts
    return record // RECORD_WORDS, 0

"""Row patterns, and their translation into a program for the automaton."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

import numpy as np

from rsqldb_engine.core.arrays import Indices

Skip = Literal["past last row", "to next row", "to first", "to last"]
"""Where the search goes on after a match."""

NOWHERE = -1
INSTRUCTION_WORDS = 4


class Move(IntEnum):
    """An instruction is a move, two operands and a slot in the table of visited states."""

    TAKE = 0
    """Map the next row to a variable. If it does not fit, go to the second operand, or else backtrack."""
    SPLIT = 1
    """Go to the first operand, and if that fails, to the second."""
    JUMP = 2
    ACCEPT = 3


@dataclass(frozen=True)
class Pattern:
    """A regular expression over pattern variables, which are numbered from 0."""

    kind: Literal["variable", "sequence", "alternation", "repetition"]
    parts: tuple["Pattern", ...] = ()
    variable: int = 0
    least: int = 1
    most: int | None = 1
    greedy: bool = True

    @property
    def shortest(self) -> int:
        """The fewest rows that it can match."""
        lengths = [part.shortest for part in self.parts] or [1]
        return min(lengths) if self.kind == "alternation" else sum(lengths) * self.least

    @property
    def size(self) -> int:
        """How many variables it has once its repetitions are written out."""
        return (sum(part.size for part in self.parts) or 1) * (self.most or self.least + 1)

    @property
    def is_fixed(self) -> bool:
        """Whether all its matches have the same variables."""
        return self.kind != "alternation" and self.least == self.most and all(part.is_fixed for part in self.parts)


def compile_pattern(pattern: Pattern) -> tuple[Indices, int]:
    """The program, and how many of its instructions have a slot. Those are the ones that offer a choice."""
    program: list[list[int]] = []
    _emit(pattern, program)
    program.append([Move.ACCEPT, 0, NOWHERE])
    choices = [step for step in program if step[2] != NOWHERE]
    for slot, step in enumerate(choices):
        step.append(slot)
    return np.array([(*step, NOWHERE)[:INSTRUCTION_WORDS] for step in program], np.int64).ravel(), len(choices)


def _emit(pattern: Pattern, program: list[list[int]]) -> None:
    match pattern.kind:
        case "variable":
            program.append([Move.TAKE, pattern.variable, NOWHERE])
        case "sequence":
            required = max((place for place, part in enumerate(pattern.parts) if part.shortest), default=0)
            for place, part in enumerate(pattern.parts):
                # As in Flink, an optional variable leaves its row to a required one that can take it.
                is_optional = part.most == 1 and not part.least and part.parts[0].kind == "variable"
                _emit(replace(part, greedy=False) if is_optional and place < required else part, program)
        case "alternation":
            exits = []
            for part in pattern.parts[:-1]:
                program.append(split := [Move.SPLIT, len(program) + 1, NOWHERE])
                _emit(part, program)
                program.append(jump := [Move.JUMP, NOWHERE, NOWHERE])
                exits.append(jump)
                split[2] = len(program)
            _emit(pattern.parts[-1], program)
            for jump in exits:
                jump[1] = len(program)
        case "repetition":
            _emit_repetition(pattern, program)


def _emit_repetition(pattern: Pattern, program: list[list[int]]) -> None:
    (body,) = pattern.parts
    for _ in range(pattern.least):
        _emit(body, program)
    # As in Flink, a greedy variable that repeats gives no row back.
    is_possessive = pattern.greedy and body.kind == "variable" and pattern.most != 1
    heads = []
    for _ in range(1 if pattern.most is None else pattern.most - pattern.least):
        heads.append(len(program))
        if is_possessive:
            program.append([Move.TAKE, body.variable, NOWHERE])
        else:
            program.append([Move.SPLIT, len(program) + 1, len(program) + 1])
            _emit(body, program)
    if pattern.most is None:
        program.append([Move.JUMP, heads[0], NOWHERE])
    for head in heads:
        program[head][2 if pattern.greedy else 1] = len(program)

"""Reads from a step's bytecode which names it may use before it has set them: those carry a value over.

A name is a variable `x`, what that variable's object contains, `x[]`, or an attribute of any object, `.x`.
"""

import dis
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType

# From Python 3.13, one instruction can use two variables. `_AND_CLEAR` only makes room for a comprehension's.
_USES_A_VARIABLE = re.compile(r"(LOAD|STORE)_(FAST|NAME|GLOBAL|DEREF)(?!_AND_CLEAR)")
_LOADS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_BUILDS_AN_INDEX = re.compile(r"LOAD_(FAST|NAME|GLOBAL|DEREF|CONST|SMALL_INT)|BUILD_(SLICE|TUPLE)")
_INDEX_LENGTHS = {"STORE_SUBSCR": 1, "STORE_SLICE": 2}
_OVERWRITING_METHODS = (
    "clear",
    "fill",
    "fill_",
    "zero_",
    "copy_",
    "normal_",
    "uniform_",
    "resize_",
    "set_epoch",
)
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_NEVER_GOES_ON = (*_RETURNS, "JUMP_FORWARD", "RAISE_VARARGS", "RERAISE")
_READS_OF_THE_STATE = (["state", "get"], ["state", "setdefault"])
MAX_CALL_DEPTH = 20


@dataclass
class Uses:
    read_first: dict[str, None] = field(default_factory=dict)  # an ordered set
    always_set: set[str] = field(default_factory=set)
    ever_set: set[str] = field(default_factory=set)

    def is_set_before_each_read(self, name: str) -> bool:
        return name in self.ever_set and name not in self.read_first


class UseFinder:
    """Follows calls into `functions`, which has the code that a variable or an attribute may stand for."""

    def __init__(self, functions: Mapping[str, Collection[CodeType]], filename: str) -> None:
        self._functions, self._filename = functions, filename
        self._by_code: dict[CodeType, Uses] = {}

    def uses(self, instructions: Sequence[dis.Instruction], depth: int = 0) -> Uses:
        """Skips `except` blocks. An inner `for` is taken to run, and to enter a branch that ends it."""
        found = Uses()
        is_set: set[str] | None = set()  # on every way here; None if only a jump or an exception leads here
        jumps: dict[int, list[set[str]]] = {}  # what is set at each jump, by its target
        at_exits: list[set[str]] = []
        for index, instruction in enumerate(instructions):
            if ways := jumps.pop(instruction.offset, None):
                is_set = set.intersection(*ways, *([] if is_set is None else [is_set]))
            if is_set is None:
                continue
            # A comprehension or a lambda is taken to run where it is written.
            codes = [instruction.argval] if type(instruction.argval) is CodeType else []
            for name, is_read in _names_used(instructions, index):
                if not is_read:
                    is_set.add(name)
                    found.ever_set.add(name)
                    continue
                if name not in is_set:
                    found.read_first[name] = None
                codes += self._functions.get(name, ())
            for code in codes:
                called = self._uses_of_function(code, depth + 1)
                found.read_first |= {each: None for each in called.read_first if each not in is_set}
                found.ever_set |= called.ever_set
                is_set |= called.always_set
            is_jump = "JUMP" in instruction.opname
            if is_jump and instruction.argval > instruction.offset:
                jumps.setdefault(instruction.argval, []).append(set(is_set))
            starts_next_step = is_jump and instruction.argval < instructions[0].offset
            if starts_next_step or instruction.opname in _RETURNS:
                at_exits.append(set(is_set))
            if _never_goes_on(instruction):
                is_set = None
        found.always_set = set.intersection(*at_exits) if at_exits else set()
        return found

    def _uses_of_function(self, code: CodeType, depth: int) -> Uses:
        if code in self._by_code or depth > MAX_CALL_DEPTH:
            return self._by_code.get(code, Uses())
        self._by_code[code] = Uses()  # for a function that calls itself
        uses = self.uses(list(dis.get_instructions(code)), depth)
        own_locals = code.co_varnames + code.co_cellvars

        def is_shared(name: str) -> bool:
            shares_variables = code.co_filename == self._filename
            return name.startswith(".") or (shares_variables and name.removesuffix("[]") not in own_locals)

        self._by_code[code] = Uses(
            dict.fromkeys(filter(is_shared, uses.read_first)),
            set(filter(is_shared, uses.always_set)),
            set(filter(is_shared, uses.ever_set)),
        )
        return self._by_code[code]


def _never_goes_on(instruction: dis.Instruction) -> bool:
    is_forward = instruction.opname == "JUMP_ABSOLUTE" and instruction.argval > instruction.offset  # 3.10
    return is_forward or instruction.opname in _NEVER_GOES_ON


def _names_used(instructions: Sequence[dis.Instruction], index: int) -> Iterator[tuple[str, bool]]:
    """Each name that one instruction uses, and whether it reads it or sets it."""
    instruction = instructions[index]
    if instruction.opname == "STORE_ATTR":
        yield f".{instruction.argval}", False
    elif instruction.opname in _LOADS_AN_ATTRIBUTE:
        yield f".{instruction.argval}", not _is_overwritten(instructions, index, 0)
    elif [each.argval for each in instructions[max(index - 3, 0) : index - 1]] in _READS_OF_THE_STATE:
        return  # only a default, as in `best = loop.state.get("best", best)`
    operands = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    actions = [action for action, _ in _USES_A_VARIABLE.findall(instruction.opname)]
    for position, (action, name) in enumerate(zip(actions, operands, strict=False), 1):
        yield name, action == "LOAD"
        yield (
            f"{name}[]",
            action == "LOAD" and not _is_overwritten(instructions, index, len(actions) - position),
        )


def _is_overwritten(instructions: Sequence[dis.Instruction], loaded_at: int, values_above: int) -> bool:
    """Whether an object was loaded only for `x[i] = ...`, or for a call such as `x.clear()`."""
    for index in range(loaded_at + 1, len(instructions)):
        instruction = instructions[index]
        is_data = instruction.opname in _LOADS_AN_ATTRIBUTE and instruction.argval == "data"  # a tensor's
        if is_data or instruction.opname == "EXTENDED_ARG":
            continue
        if instruction.opname in _LOADS_AN_ATTRIBUTE:
            return values_above == 0 and instruction.argval in _OVERWRITING_METHODS
        if not _BUILDS_AN_INDEX.match(instruction.opname):
            return _INDEX_LENGTHS.get(instruction.opname) == values_above
        values_above += dis.stack_effect(instruction.opcode, instruction.arg)
        if values_above < 1:  # the object has become a part of an index
            break
    return False

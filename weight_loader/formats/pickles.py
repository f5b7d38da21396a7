"""Reads a pickle as a description. Nothing that it names is imported, looked up or called.

The standard unpickler is not used, even with an allow-list: a few bytes make it allocate gigabytes
for its memo, hash a tuple for ever, or overflow the C stack. Here nothing is hashed or compared.
"""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MOST_INSTRUCTIONS = 10_000_000  # a tensor takes about 35

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    *("INT", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE8"),
}
# BINBYTES, SHORT_BINBYTES, BINBYTES8 and BYTEARRAY8, and the size of the length that each has.
_BLOBS = {0x42: 4, 0x43: 1, 0x8E: 8, 0x96: 8}
_PYTHON_2_STRINGS = {"STRING", "BINSTRING", "SHORT_BINSTRING"}


class PickleError(ValueError):
    pass


class PickleOverLimit(PickleError):
    """Its text is the limit."""


class PickleCutShort(PickleError):
    pass


@dataclass(frozen=True, slots=True, eq=False)
class Global:
    """A class or function, by its dotted name."""

    name: str


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Persistent:
    """A reference to something outside the pickle."""

    key: Any


@dataclass(slots=True, eq=False, repr=False)
class Object:
    """What `maker(*arguments)` would give, and what would be put in it. A dict has no maker."""

    maker: Any = None
    arguments: tuple[Any, ...] = ()
    state: Any = None
    entries: list[Any] = field(default_factory=list)  # keys and values, in turn
    items: list[Any] | None = None

    @property
    def made_by(self) -> str:
        return self.maker.name if type(self.maker) is Global else ""

    def pairs(self) -> list[tuple[Any, Any]]:
        return list(zip(self.entries[::2], self.entries[1::2], strict=True))


@dataclass(frozen=True, slots=True)
class Blob:
    """Bytes, left where they are."""

    offset: int
    size: int


class Pickle(NamedTuple):
    value: Any  # of plain values, lists (for sets too), tuples and the classes above
    end: int
    references: list[Persistent]


def parse(data: bytes, start: int = 0, most: int = MOST_INSTRUCTIONS) -> Pickle:
    return _run(_Machine(data, io.BytesIO(data)), start, most)


def parse_stream(stream: io.RawIOBase, size: int) -> Pickle:
    """Slower for each instruction, but the bytes in the pickle are never read."""
    return _run(_Machine(_Indexed(stream, size), stream), stream.tell(), MOST_INSTRUCTIONS)


@dataclass(frozen=True)
class _Indexed:
    stream: io.RawIOBase
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, at: int | slice) -> Any:
        self.stream.seek(at if isinstance(at, int) else at.start)
        data = self.stream.read(1 if isinstance(at, int) else at.stop - at.start) or b""
        return data[0] if isinstance(at, int) else data


def _run(machine: "_Machine", start: int, most: int) -> Pickle:
    try:
        return machine.run(start, most)
    except PickleError:
        raise
    except (IndexError, KeyError, ValueError, OverflowError):
        if machine.stream.tell() >= len(machine.data):
            raise PickleCutShort("it ends too soon") from None
        raise PickleError(f"the instruction before byte {machine.stream.tell()} is wrong") from None


class _Machine:
    def __init__(self, data: bytes | _Indexed, stream: Any) -> None:
        self.data, self.stream = data, stream
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.references: list[Persistent] = []

    def run(self, at: int, most: int) -> Pickle:
        data, stack, memo, stream = self.data, self.stack, self.memo, self.stream
        push, pop, number = stack.append, stack.pop, int.from_bytes
        try:
            # What torch writes for every tensor is decoded here, for speed, and the rest in `step`.
            for _ in range(most):
                code = data[at]
                at += 1
                if code == 0x72:  # LONG_BINPUT
                    memo[number(data[at : at + 4], "little")] = stack[-1]
                    at += 4
                elif code == 0x68:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif code == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif code == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif code == 0x6A:  # LONG_BINGET
                    push(memo[number(data[at : at + 4], "little")])
                    at += 4
                elif code == 0x4D:  # BININT2
                    push(data[at] | data[at + 1] << 8)
                    at += 2
                elif code == 0x58:  # BINUNICODE
                    first = at + 4
                    at = first + number(data[at:first], "little")
                    push(data[first:at].decode("utf-8", "surrogatepass"))
                elif code == 0x28:  # MARK
                    self.marks.append(len(stack))
                elif code == 0x74:  # TUPLE
                    push(tuple(self.marked()))
                elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                    arguments = pop()
                    push(_call(pop(), arguments))
                elif code == 0x71:  # BINPUT
                    memo[data[at]] = stack[-1]
                    at += 1
                elif code == 0x85:  # TUPLE1
                    push((pop(),))
                elif code == 0x86:  # TUPLE2
                    stack[-2:] = [(stack[-2], stack[-1])]
                elif code == 0x29:  # EMPTY_TUPLE
                    push(())
                elif code == 0x89:  # NEWFALSE
                    push(False)
                elif code == 0x51:  # BINPERSID
                    self.references.append(Persistent(pop()))
                    push(self.references[-1])
                elif code == 0x7D:  # EMPTY_DICT
                    push(Object())
                elif code == 0x75:  # SETITEMS
                    entries = self.marked()
                    _set_items(stack[-1], entries)
                elif code == 0x62:  # BUILD
                    state = pop()
                    if type(stack[-1]) is not Object or stack[-1].state is not None:
                        raise PickleError("it sets the state of something that cannot take one")
                    stack[-1].state = state
                elif code == 0x4A:  # BININT
                    push(number(data[at : at + 4], "little", signed=True))
                    at += 4
                elif code == 0x8C:  # SHORT_BINUNICODE
                    first = at + 1
                    at = first + data[at]
                    push(data[first:at].decode("utf-8", "surrogatepass"))
                elif code in _BLOBS:
                    first = at + _BLOBS[code]
                    at = min(len(data), first + number(data[at:first], "little"))
                    push(Blob(first, at - first))
                elif code == 0x2E:  # STOP
                    if len(stack) != 1 or self.marks:
                        raise PickleError("it ends with its work unfinished")
                    return Pickle(pop(), at, self.references)
                else:
                    opcode = _OPCODES[code]
                    stream.seek(at)
                    argument = opcode.arg.reader(stream) if opcode.arg else None
                    at = stream.tell()
                    self.step(opcode.name, argument)
        finally:
            stream.seek(max(at, stream.tell()))
        raise PickleOverLimit(f"{most:,} instructions")

    def marked(self) -> list[Any]:
        first = self.marks.pop()
        if first > len(self.stack):
            raise IndexError
        values = self.stack[first:]
        del self.stack[first:]
        return values

    def popped(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def step(self, name: str, argument: Any) -> None:
        stack, push = self.stack, self.stack.append
        if name in _LITERALS:
            push(argument)
        elif name in _CONSTANTS:
            push(_CONSTANTS[name])
        elif name in _PYTHON_2_STRINGS:
            push(argument.encode("latin-1").decode("utf-8", "backslashreplace"))
        elif name == "GET":
            push(self.memo[argument])
        elif name == "PUT":
            if not 0 <= argument < 2**32:
                raise KeyError
            self.memo[argument] = stack[-1]
        elif name == "TUPLE3":
            push(tuple(self.popped(3)))
        elif name in ("EMPTY_LIST", "EMPTY_SET", "LIST", "FROZENSET"):
            push([] if name.startswith("EMPTY") else self.marked())
        elif name == "DICT":
            push(_set_items(Object(), self.marked()))
        elif name == "SETITEM":
            entries = self.popped(2)
            _set_items(stack[-1], entries)
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self.popped(1) if name == "APPEND" else self.marked()
            _append(stack[-1], items)
        elif name == "POP" and self.marks[-1:] != [len(stack)]:
            stack.pop()
        elif name in ("POP", "POP_MARK"):
            self.marked()
        elif name == "DUP":
            push(stack[-1])
        elif name not in ("PROTO", "FRAME"):
            push(self.named(name, argument))

    def named(self, name: str, argument: Any) -> Global | Object:
        if name == "GLOBAL":
            return Global(argument.replace(" ", "."))
        if name == "STACK_GLOBAL":
            parts = self.popped(2)
            if any(type(part) is not str or len(part) > 256 for part in parts):
                raise PickleError("it names a class by something that is no name")
            return Global(".".join(parts))
        if name in ("EXT1", "EXT2", "EXT4"):
            return Global(f"extension {argument}")
        if name == "INST":
            return Object(Global(argument.replace(" ", ".")), tuple(self.marked()))
        if name == "OBJ":
            maker, *arguments = self.marked()
            return Object(maker, tuple(arguments))
        if name == "NEWOBJ_EX":
            maker, positional, keywords = self.popped(3)
            return Object(maker, (positional, keywords))
        raise PickleError(f"it uses the instruction {name}, which no checkpoint needs")


def _call(maker: Any, arguments: Any) -> Object:
    if type(arguments) is not tuple:
        raise PickleError("it makes a call with no arguments")
    return Object(maker, arguments)


def _set_items(target: Any, entries: list[Any]) -> Any:
    if type(target) is not Object or len(entries) % 2:
        raise PickleError("it sets an item of something that is no dict")
    target.entries += entries
    return target


def _append(target: Any, items: list[Any]) -> None:
    if type(target) is Object:
        target.items = target = target.items or []
    if type(target) is not list:
        raise PickleError("it appends to something that is no list")
    target += items

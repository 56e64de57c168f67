"""Reads a pickle as data. Nothing that it names is imported or called: a name becomes a `Global`, a call a `Call`.

This follows the opcodes itself, because even a restricted `pickle.Unpickler` sets attributes, consults copyreg and
allocates whatever sizes a payload states.
"""

import io
import pickletools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

_LITERALS = {
    "BININT",
    "BININT1",
    "BININT2",
    "LONG1",
    "BINFLOAT",
    "BINUNICODE",
    "SHORT_BINUNICODE",
    "BINUNICODE8",
    "BINBYTES",
    "SHORT_BINBYTES",
    "BINBYTES8",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MOST_OPCODES = 1 << 22  # a tensor takes up to 150


@dataclass(frozen=True)
class Global:
    name: str


@dataclass(eq=False, repr=False)  # a pickle can hold cycles
class Call:
    name: str
    args: tuple[Any, ...]
    state: Any = None


class Decoder:
    """For the pickles of one payload, nested ones too, which share one allowance of work."""

    def __init__(self, allowed: Container[str]) -> None:
        self._allowed, self._opcodes = allowed, 0
        self.calls: list[Call] = []  # of the pickles that were accepted

    def read(self, stream: io.BytesIO) -> Any:
        """The next pickle of the stream. Raises ValueError if it is damaged, or names anything that is not allowed."""
        machine = _Machine(self._allowed)
        try:
            for opcode, argument, _ in pickletools.genops(_Binary(stream)):
                self._opcodes += 1
                if self._opcodes > _MOST_OPCODES:
                    raise ValueError("it is too long; send fewer tensors in a call")
                machine.step(opcode.name, argument)
            [result] = machine.stack
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            reason = error if isinstance(error, ValueError) else "its opcodes do not fit together"
            raise ValueError(f"the pickle is refused: {reason!s:.200}") from None
        self.calls += machine.calls
        return result


class _Binary(io.BytesIO):
    """Of the opcodes that end in a newline, only GLOBAL is read; pickletools would decode the others' escapes."""

    def __init__(self, stream: io.BytesIO) -> None:
        self.read, self.tell, self._stream = stream.read, stream.tell, stream  # type: ignore[method-assign]

    def readline(self, size: int | None = -1) -> bytes:
        if b"\\" in (line := self._stream.readline(256)):
            raise ValueError("it holds a name with a backslash")
        return line


class _Machine:
    def __init__(self, allowed: Container[str]) -> None:
        self._allowed = allowed
        self.stack: list[Any] = []
        self.calls: list[Call] = []
        self._outer: list[list[Any]] = []  # the stacks under each mark
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode == "EMPTY_LIST" else {})
            case "MARK":
                self._outer.append(stack)
                self.stack = []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self._take(int(opcode[5:] or 0))
                self.stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                items = self._take(int(opcode == "APPEND"))
                _expect(self.stack[-1], list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 * (opcode == "SETITEM"))
                keys = [_expect(key, str) for key in items[::2]]
                _expect(self.stack[-1], dict).update(zip(keys, items[1::2], strict=True))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(argument.split(" ") if argument else [_expect(part, str) for part in self._take(2)])
                if name not in self._allowed:
                    raise ValueError(f"it names {name!r:.100}, which is not allowed")
                stack.append(Global(name))
            case "REDUCE" | "NEWOBJ":
                function, args = self._take(2)
                self.calls.append(Call(_expect(function, Global).name, _expect(args, tuple)))
                stack.append(self.calls[-1])
            case "BUILD":
                state = stack.pop()
                _expect(stack[-1], Call).state = state
            case "BINPERSID":
                stack.append(Call("persistent_id", _expect(stack.pop(), tuple)))
            case _:
                raise ValueError(f"it uses the opcode {opcode}, which a payload of tensors has no need of")

    def _take(self, count: int) -> list[Any]:
        """So many items, or with 0, all since the last mark."""
        if count:
            return [self.stack.pop() for _ in range(count)][::-1]
        items, self.stack = self.stack, self._outer.pop()
        return items


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"it has a {type(value).__name__} where a {kind.__name__} belongs")
    return value

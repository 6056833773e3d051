"""Reads a pickle as data. A class or function that it names stays a name, and a call stays a record of one.

The standard unpickler, even with `find_class` closed, lets a file claim gigabytes for its memo or overflow the
C stack by hashing a deep tuple. So the opcodes that `pickletools` parses are replayed here on inert values.
"""

import io
import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minidet.weights_io.files import FormatError

MOST_OPCODES = 5_000_000
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")


@dataclass(eq=False, repr=False)
class Instance:
    """What `kind(*arguments)` would have made. With no arguments at all, it is the class or function itself."""

    kind: str
    arguments: tuple[Any, ...] | None = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


def _called(function: Any, arguments: Any) -> Any:
    if not isinstance(function, Instance) or not isinstance(arguments, tuple):
        raise TypeError("a call of something that is not a function")
    if function.kind.endswith("._reconstructor"):  # how protocols 0 and 1 make an object
        return Instance(arguments[0].kind, ())
    return Instance(function.kind, arguments)


def _store(target: Any, pairs: list[Any]) -> None:
    """Only short, plain keys are kept, since nothing else can name a weight and hashing it has no bound."""
    items = target.items if isinstance(target, Instance) else target
    if not isinstance(items, dict):
        raise TypeError("items for something that is not a mapping")
    for key, value in zip(pairs[::2], pairs[1::2], strict=True):
        if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**32):
            items[key] = value


def read_pickle(stream: io.BytesIO, persistent: Callable[[Any], Any]) -> Any:
    try:
        return _replay(stream, persistent)
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise FormatError(f"the pickle inside is damaged ({error!s:.100})") from None


def _replay(stream: io.BytesIO, persistent: Callable[[Any], Any]) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each mark
    memo: dict[int, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MOST_OPCODES:
            raise FormatError(f"the pickle inside is longer than the limit of {MOST_OPCODES:,} opcodes")
        marked: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            marked, stack = stack, outer.pop()
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "POP_MARK":
                pass
            case "MARK":
                outer.append(stack)
                stack = []
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument % 2**32] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument or 0])
            case "POP":
                stack.pop()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(int(name[-1]))][::-1]))
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(marked))
            case "LIST" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append(marked)
            case "DICT" | "EMPTY_DICT":
                stack.append({})
                _store(stack[-1], marked)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = [stack.pop()] if name == "APPEND" else marked
                (stack[-1].elements if isinstance(stack[-1], Instance) else stack[-1]).extend(added)
            case "SETITEM" | "SETITEMS":
                pairs = [stack.pop(), stack.pop()][::-1] if name == "SETITEM" else marked
                _store(stack[-1], pairs)
            case "GLOBAL":
                stack.append(Instance(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Instance(".".join([stack.pop(-2)[:200], stack.pop()[:200]])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if name == "NEWOBJ_EX":
                    stack.pop()
                stack.append(_called(stack.pop(-2), stack.pop()))
            case "BUILD":
                stack[-1].state = stack.pop()
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case _ if name in CONSTANTS:
                stack.append(CONSTANTS[name])
            case _ if any(word in name for word in LITERALS):
                stack.append(argument)
            case _:
                raise ValueError(f"PyTorch never writes the opcode {name}")
    return stack.pop()

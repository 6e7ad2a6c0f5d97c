"""A digest of everything that decides a kernel's machine code.

Numba compiles a function's bytecode, and freezes into it the globals that it names. So that is
what is hashed: the bytecode, the value of each constant, and the same for each function that it
calls, in whatever file. No path or line number counts.

A hash of the source would be shorter, but could serve stale code: a file may change after it was
imported, and a constant may be patched before its kernel compiles. It would also have to cover
every file that a kernel's module imports, so that most edits would compile many kernels again.
"""

import dis
import enum
import hashlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.core.types import ExternalFunction

_FORMAT = 3  # Raise this when `cache.py` changes what its files hold.
# What comes from these is known by its name, since their versions count.
_LIBRARIES = {"builtins", "llvmlite", "math", "numba", "numpy", "operator", "typing"}
# Any other of Numba's settings may change the code, as NUMBA_BOUNDSCHECK does.
_HARMLESS_SETTINGS = {"CACHE_DIR", "NUMBA_DEFAULT_NUM_THREADS", "NUMBA_NUM_THREADS"}
_PLAIN = (type(None), type(...), int, float, complex, str, bytes, slice, np.generic)

# Each global and function as this process first saw it. A kernel that is already compiled keeps
# the old value of one that has changed since, and passes that on to kernels that call it.
_first_seen: dict[str, str] = {}


class _UnknownError(Exception):
    """A value that cannot be described so that any change to it would show."""


def fingerprint(kernel: Dispatcher, signature: Any, processor: tuple[str, ...]) -> str | None:
    """A digest of `kernel` for these types and this processor. None if it must not be cached."""
    uses = _Uses()
    try:
        name = uses.describe(kernel)
    except _UnknownError:
        return None
    if any(_first_seen.setdefault(used, text) != text for used, text in uses.found.items()):
        return None
    facts = (name, sorted(uses.found.items()), _describe_types(signature), processor, _compiler())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _compiler() -> tuple[object, ...]:
    settings = [
        (name, value)
        for name, value in sorted(vars(numba.config).items())
        if name.isupper() and name not in _HARMLESS_SETTINGS
    ]
    return _FORMAT, sys.version, numba.__version__, llvmlite.__version__, np.__version__, settings


def _describe_types(types: Any) -> object:
    """Numba's name for a named tuple leaves out its fields, whose order the code relies on."""
    members = types if isinstance(types, tuple) else getattr(types, "types", ())
    return repr(types), getattr(types, "fields", ()), list(map(_describe_types, members))


class _Uses:
    """Collects in `found` a description of each function and global that a value depends on."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self._visited: set[FunctionType] = set()

    def describe(self, value: Any) -> str:
        if isinstance(value, Dispatcher):
            options = sorted(value.targetoptions.items())
            return f"kernel {self.describe(value.py_func)} {options} {value.locals}"
        if isinstance(value, _Intrinsic):
            return f"intrinsic {self.describe(value._defn)}"
        if isinstance(value, ExternalFunction):
            return f"C function {value.symbol} {value.sig}"
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            return f"module {value.__name__}"
        if isinstance(value, _PLAIN):
            return f"{type(value).__name__} {value!r}"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            content = hashlib.sha256(value.tobytes()).hexdigest()
            return f"array {value.dtype} {value.shape} {value.strides} {content}"
        if isinstance(value, tuple):
            return f"tuple {getattr(value, '_fields', '')} {list(map(self.describe, value))}"
        if isinstance(value, frozenset):
            return f"set {sorted(map(self.describe, value))}"
        if isinstance(value, enum.EnumType):
            return f"enum {value.__module__}.{value.__qualname__} {value.__members__}"
        if isinstance(value, type) and hasattr(value, "_field_defaults"):  # a named tuple's class
            fields = self.describe((vars(value)["_fields"], tuple(value._field_defaults.items())))
            return f"named tuple {value.__module__}.{value.__qualname__} {fields}"
        if isinstance(value, CodeType):
            return self._describe_code(value)
        if isinstance(value, type | np.ufunc) or inspect.isroutine(value):
            if _is_library(getattr(value, "__module__", None) or ""):
                return f"library {value.__module__}.{value.__name__}"
            if isinstance(value, FunctionType) and not value.__closure__:
                return self._add_function(value)
        raise _UnknownError

    def _describe_code(self, code: CodeType) -> str:
        arguments = (code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames)
        body = (code.co_code, code.co_exceptiontable, code.co_names, self.describe(code.co_consts))
        return hashlib.sha256(repr((arguments, body)).encode()).hexdigest()

    def _add_function(self, function: FunctionType) -> str:
        """Returns only its name, so that functions may call each other in a circle."""
        name = f"{function.__module__}.{function.__qualname__}"
        if function not in self._visited:
            self._visited.add(function)
            defaults = (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
            self._add(f"def {name}", (function.__code__, defaults))
            for path in _global_paths(function.__code__):
                self._add_global(function.__globals__, path)
        return name

    def _add_global(self, namespace: dict[str, Any], path: list[str]) -> None:
        if path[0] not in namespace:  # It is built in, like `range`.
            return
        value = namespace[path[0]]
        name = f"{namespace.get('__name__')}.{path[0]}"
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            if len(path) == 1 or path[1] not in vars(value):
                raise _UnknownError
            self._add(name, value.__name__)
            self._add_global(vars(value), path[1:])
        else:
            self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        text = self.describe(value)
        if self.found.setdefault(name, text) != text:  # Two functions have one name.
            raise _UnknownError


def _global_paths(code: CodeType) -> Iterator[list[str]]:
    """Each global that `code` reads, with the attributes that follow: ["player", "FOUR"]."""
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        if path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if path:
                yield path
            path = [instruction.argval] if instruction.opname == "LOAD_GLOBAL" else []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # an inner function or a comprehension
            yield from _global_paths(constant)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES

"""A copy of all that a plug-in can remember, which can be put back in place.

It reaches attributes, class attributes, closures, and the globals that the plug-in's code names. It cannot reach a
file, another process or a compiled library's memory.
"""

import operator
import os
import site
import sys
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

OURS = {"target", "drafter", "spec", "experiments"}
ATOMS = {type(None), bool, int, float, complex, str, bytes, range}
ABSENT: Any = object()
ITEM_BYTES = 1024  # of an array, which count as one item

copies: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by the array's id, so that weights are copied once


class TooLarge(Exception):
    """The plug-in holds more items than the snapshot may copy."""


def package_of(owner: object) -> str:
    return str(getattr(owner, "__module__", "")).partition(".")[0]


def is_plugin(value: object) -> bool:
    return value is not None and package_of(type(value)) not in OURS


@cache
def is_library(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = file.startswith((*site.getsitepackages(), site.getusersitepackages()))
    return installed or package in OURS or package in sys.stdlib_module_names


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class Snapshot:
    """The state of these plug-ins. `most` limits the items that it copies."""

    def __init__(self, *plugins: object, most: int = sys.maxsize) -> None:
        self.packages = {package_of(kind) for one in plugins if is_plugin(one) for kind in type(one).__mro__}
        self.packages -= {*OURS, *sys.stdlib_module_names, "torch"}
        self.steps: list[Callable[[], object]] = []
        self.room = most
        seen: dict[int, object] = {id(shared): shared for shared in (sys.modules, os.environ)}
        pending = [*plugins]
        while pending:
            if type(value := pending.pop()) not in ATOMS and id(value) not in seen:
                seen[id(value)] = value
                pending += self._copy(value)

    def restore(self) -> None:
        for step in self.steps:
            step()

    def _spend(self, items: int) -> None:
        self.room -= items
        if self.room < 0:
            raise TooLarge

    def _is_own(self, package: str) -> bool:
        return package in self.packages or not is_library(package)

    def _copy(self, value: Any) -> Iterator[object]:
        """Notes how to restore one object, and yields those that it refers to."""
        kind = type(value)
        if isinstance(value, Tensor | np.ndarray):
            self._array(value)
            if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
                yield from self._attributes(value, ["grad"])
        elif isinstance(value, type):
            if self._is_own(package_of(value)):
                yield from (*value.__bases__, *self._class(value))
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, CellType):
            with suppress(ValueError):  # it is empty
                yield from self._attributes(value, ["cell_contents"])
        elif isinstance(value, MethodType | staticmethod | classmethod | property | partial):
            yield from (getattr(value, name, None) for name in "__self__ __func__ fget func args keywords".split())
        elif hasattr(kind, "cache_clear"):  # memoised work would be free in a repeat
            misses = value.cache_info().misses
            self.steps.append(lambda: value.cache_info().misses == misses or value.cache_clear())
            yield value.__wrapped__
        elif not isinstance(value, ModuleType) and package_of(kind) not in OURS:
            yield from self._items(value)
            # The standard library's other objects are machinery, such as threads, files and loggers.
            if package_of(kind) not in sys.stdlib_module_names or isinstance(value, Collection | SimpleNamespace):
                slots = (slot for base in kind.__mro__ for slot in vars(base).values())
                names = [slot.__name__ for slot in slots if isinstance(slot, MemberDescriptorType)]
                yield from (kind, getattr(value, "__dict__", None), *self._attributes(value, names))

    def _items(self, value: Any) -> Iterable[object]:
        if not isinstance(value, dict | list | set | deque | bytearray | array | tuple | frozenset):
            return ()
        self._spend(len(value))
        items = list(contents(value))
        if not isinstance(value, tuple | frozenset):
            self.steps.append(partial(refill, value, items))
        return items

    def _attributes(self, owner: object, names: Iterable[str]) -> list[object]:
        values = {name: getattr(owner, name, ABSENT) for name in names}
        self.steps += [partial(reset, owner, name, value) for name, value in values.items()]
        return list(values.values())

    def _class(self, kind: type) -> Iterable[object]:
        saved = dict(vars(kind))

        def restore() -> None:
            for name in saved.keys() | vars(kind).keys():
                if (value := saved.get(name, ABSENT)) is not vars(kind).get(name, ABSENT):
                    delattr(kind, name) if value is ABSENT else setattr(kind, name, value)

        self.steps.append(restore)
        return [value for name, value in saved.items() if not name.startswith("__") or callable(value)]

    def _function(self, function: FunctionType) -> Iterator[object]:
        yield vars(function)  # a decorator's has what it wraps
        if not self._is_own(str(function.__globals__.get("__name__")).partition(".")[0]):
            return
        yield from (function.__defaults__, function.__kwdefaults__, function.__closure__)
        names = {name for name in names_in(function.__code__) if not name.startswith("__")}
        scopes = [function.__globals__]
        for scope in scopes:  # which grows by the user's modules that it names
            saved = {name: scope[name] for name in names & scope.keys()}
            self.steps.append(partial(scope.update, saved))
            for value in saved.values():
                if not isinstance(value, ModuleType):
                    yield value
                elif self._is_own(value.__name__.partition(".")[0]) and all(vars(value) is not s for s in scopes):
                    scopes.append(vars(value))

    def _array(self, value: Tensor | np.ndarray) -> None:
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return
        self._spend(value.nbytes // ITEM_BYTES)
        if (saved := copies.get(id(value))) is None or not equal(value, saved):
            saved = value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value.copy()
            copies[id(value)] = saved
        self.steps.append(partial(overwrite, value, saved))


def contents(container: Any) -> Iterable[Any]:
    return chain.from_iterable(container.items()) if isinstance(container, dict) else container


def refill(container: Any, items: list[Any]) -> None:
    if len(now := list(contents(container))) == len(items) and all(map(operator.is_, now, items)):
        return
    if isinstance(container, bytearray | array):
        del container[:]
    else:
        container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def reset(owner: object, name: str, value: object) -> None:
    if getattr(owner, name, ABSENT) is not value:
        object.__delattr__(owner, name) if value is ABSENT else object.__setattr__(owner, name, value)


def equal(value: Tensor | np.ndarray, saved: Any) -> bool:
    if isinstance(value, Tensor) != isinstance(saved, Tensor) or value.dtype != saved.dtype:
        return False
    return torch.equal(value.cpu(), saved) if isinstance(value, Tensor) else np.array_equal(value, saved)


def overwrite(value: Tensor | np.ndarray, saved: Any) -> None:
    if equal(value, saved):  # weights may be mapped from a file that is read-only
        return
    if isinstance(value, np.ndarray):
        value[...] = saved
    else:
        with torch.inference_mode():
            value.data.copy_(saved) if value.shape == saved.shape else value.set_(saved.to(value.device, copy=True))

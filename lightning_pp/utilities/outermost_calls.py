"""Intercept the outermost calls of modules, without leaving anything on them that a copy or a pickle would take."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from lightning_pp._compat.patching import patched

Around = Callable[[nn.Module, Callable[[], Any], tuple[Any, ...]], Any]


@contextlib.contextmanager
def outermost_calls(
    around: Around, methods: Iterable[tuple[type, str]] = ((nn.Module, "__call__"),), may_compile: bool = True
) -> Iterator[None]:
    """Send each outermost call through `around(module, call, arguments)`. Other threads' calls are left alone.

    With `may_compile`, the interception is removed during each call, since the compiler would trace it. That takes a
    millisecond, and invalidates Python's attribute cache for every subclass.
    """
    thread, patches, is_on, is_open = threading.get_ident(), contextlib.ExitStack(), True, True

    def intercepting(method: Any) -> Any:
        @functools.wraps(method)
        def intercepted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not is_on or threading.get_ident() != thread:
                return method(module, *args, **kwargs)
            switch(False)
            try:
                return around(module, functools.partial(method, module, *args, **kwargs), (*args, *kwargs.values()))
            finally:
                switch(is_open)

        return intercepted

    def switch(on: bool) -> None:
        nonlocal is_on
        if may_compile:
            patches.close()
            if on:
                patches.enter_context(patched(replacements))
        is_on = on

    replacements = [(kind, name, intercepting(vars(kind)[name])) for kind, name in dict.fromkeys(methods)]
    patches.enter_context(patched(replacements))
    try:
        yield
    finally:
        is_on = is_open = False
        patches.close()


def generate_methods(modules: Iterable[nn.Module]) -> set[tuple[type, str]]:
    """Return `(class, "generate")` for each class of these modules, or base class, that defines that method."""
    kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    return {(kind, "generate") for kind in kinds if callable(vars(kind).get("generate"))}

"""Intercept the outermost calls of modules, without leaving anything on them that a copy or a pickle would take."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from lightning_pp.shadowing import patched

Around = Callable[[nn.Module, Callable[[], Any], tuple[Any, ...]], Any]


@contextlib.contextmanager
def outermost_calls(around: Around, methods: Iterable[tuple[type, str]] = ((nn.Module, "__call__"),)) -> Iterator[None]:
    """`around(module, call, arguments)` makes each. Calls inside it, and those of other threads, are left alone."""
    thread, stock = threading.get_ident(), {(kind, name): vars(kind)[name] for kind, name in methods}
    patches, is_on, is_open = contextlib.ExitStack(), False, True

    def intercepting(method: Any) -> Any:
        @functools.wraps(method)
        def intercepted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(method, module, *args, **kwargs)
            if threading.get_ident() != thread or not is_on:
                return call()
            switch(False)
            try:
                return around(module, call, (*args, *kwargs.values()))
            finally:
                switch(is_open)

        return intercepted

    def switch(on: bool) -> None:
        nonlocal is_on
        patches.close()
        for (kind, name), replacement in replacements.items() if on else ():
            patches.enter_context(patched(kind, name, replacement))
        is_on = on

    replacements = {place: intercepting(method) for place, method in stock.items()}
    switch(True)
    try:
        yield
    finally:
        is_open = False
        switch(False)


def generate_methods(modules: Iterable[nn.Module]) -> set[tuple[type, str]]:
    """The classes that define `generate` for these modules."""
    kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    return {(kind, "generate") for kind in kinds if callable(vars(kind).get("generate"))}

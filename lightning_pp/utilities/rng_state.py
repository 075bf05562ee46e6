"""Seed, save and restore the global generators, so that a micro-batch draws the same numbers on any rank."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_FIRST_DRAWS = random.Random(0).random(), np.random.RandomState(0).random()


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def host_state() -> tuple[object, object]:
    """Return the state of Python's and NumPy's global generators, for comparison only."""
    return random.getstate(), pickle.dumps(np.random.get_bit_generator().state)  # type: ignore[attr-defined]


def mark_host() -> None:
    """Seed Python's and NumPy's generators for `is_host_as_marked`. That is quicker than reading their state."""
    random.seed(0)
    np.random.seed(0)


def is_host_as_marked() -> bool:
    return (random.random(), np.random.random()) == _FIRST_DRAWS


class RngState:
    """Controls a rank's global generators: torch's for the CPU and the device, Python's and NumPy's."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index or 0])

    def seed(self, seed: int, host_seed: int | None = None) -> None:
        """Seed all generators. Python's and NumPy's get `host_seed` instead, if it is given."""
        host = seed if host_seed is None else host_seed
        # Every run of the step repeats the same draws from Python and NumPy, so all runs take the same branches.
        random.seed(host)
        np.random.seed([host & 0xFFFFFFFF, host >> 32, 1])  # without the third word it would draw what Python draws
        self.seed_torch(seed)

    def seed_torch(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)

    @contextlib.contextmanager
    def forked(self, seed: int) -> Iterator[None]:
        """Seed torch's generators for the block, and restore their state afterwards."""
        position = self.position()
        self.seed_torch(seed)
        try:
            yield
        finally:
            self.move_to(position)

    def position(self) -> list[Tensor]:
        """Return the state of torch's generators. It is sent along with the activations."""
        return [generator.get_state() for generator in self._generators]

    def move_to(self, position: Sequence[Tensor]) -> None:
        for generator, state in zip(self._generators, position, strict=True):
            generator.set_state(state.clone())  # set_state cannot read a view into a larger buffer

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        python, numpy, position = random.getstate(), np.random.get_state(), self.position()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            self.move_to(position)

"""Advance a CPU generator past a random initialisation, without drawing its numbers.

Every rank runs the model's constructor, and each weight's values depend on all the draws before it. Drawing them would
take a quarter of an hour for 70 billion parameters. But the generator is a Mersenne Twister, whose words obey a linear
recurrence over GF(2). So the word n places ahead is a sum of the next 19,937, chosen by the coefficients of x^n modulo
the recurrence's polynomial. Polynomials are Python integers here, with one bit for each coefficient.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import TWISTER_WORDS

_WORDS, _MIDDLE, _TWIST, _DEGREE = 624, 397, 0x9908B0DF, 19937
_SAMPLE = 2**15  # elements of the trial that counts an operator's draws
WORTH_SKIPPING = 2**19  # elements, which take about as long to draw as a jump does


def skip(op: Any, tensor: Tensor, generator: torch.Generator) -> bool:
    """Leave the generator as `op` would after filling a contiguous tensor. Return False if that is not known."""
    # Normal numbers are made in groups of 16, and a rest is drawn twice.
    draws = None if tensor.numel() % 16 else _draws_per_element(op, tensor.dtype)
    if draws is not None:
        jump(generator, draws * tensor.numel())
    return draws is not None


def jump(generator: torch.Generator, draws: int) -> None:
    """Advance the generator by this many 32-bit words."""
    blocks, rest = divmod(draws, _WORDS)
    if not blocks:
        _draw(generator, rest)
        return
    states = [_draw(generator, _WORDS) for _ in range(_DEGREE // _WORDS + 2)]
    words = np.concatenate([_words_of(state) for state in states]).astype(np.uint32)
    windows, terms = np.lib.stride_tricks.sliding_window_view(words, _WORDS), _terms(_power(_WORDS * (blocks - 1)))
    sums = [np.bitwise_xor.reduce(windows[part]) for part in np.array_split(terms, 64)]  # in parts, to stay in cache
    _words_of(states[0])[:] = np.bitwise_xor.reduce(sums)
    generator.set_state(states[0])
    _draw(generator, rest)


@functools.cache
def _draws_per_element(op: Any, dtype: torch.dtype) -> int | None:
    """Find out by a trial, which also confirms that the generator works as `jump` assumes."""
    drawn = torch.Generator().manual_seed(0)
    op(torch.empty(_SAMPLE, dtype=dtype, device="cpu"), generator=drawn)
    for draws in (1, 2):
        jump(jumped := torch.Generator().manual_seed(0), draws * _SAMPLE)
        if torch.equal(jumped.get_state(), drawn.get_state()):
            return draws
    return None


def _draw(generator: torch.Generator, count: int) -> Tensor:
    torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)
    return generator.get_state()


def _words_of(state: Tensor) -> np.ndarray:
    return state.numpy()[TWISTER_WORDS].view(np.uint64)


@functools.cache
def _power(exponent: int) -> int:
    """Return x to this power, modulo the recurrence's polynomial."""
    if exponent < _DEGREE:
        return 1 << exponent
    result = int("0".join(f"{_power(exponent // 2):b}"), 2) << exponent % 2  # squaring spreads the coefficients out
    while excess := result >> _DEGREE:
        for term in _recurrence():
            result ^= excess << term
    return result


@functools.cache
def _recurrence() -> list[int]:
    """Return the exponents of the characteristic polynomial, from the twist's parameters by Horner's rule."""
    polynomial = 1
    for bit in range(32):
        less = bit < 31
        polynomial = polynomial << _WORDS - less ^ polynomial << _MIDDLE - less ^ _TWIST >> bit & 1
    return _terms(polynomial).tolist()


def _terms(polynomial: int) -> np.ndarray:
    packed = np.frombuffer(polynomial.to_bytes(_DEGREE // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))

"""Hold what `verify` found, and format it as text."""

import textwrap
from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["identical", "within rounding", "not compared", "differs", "failed"]


@dataclass(frozen=True)
class Parting:
    """A parting is where two runs first differ by more than rounding. Steps and micro-batches count from 0."""

    step: int
    quantity: Literal["loss", "gradient", "update", "buffer"]  # the first of these that differs
    micro_batch: int | None  # its index in the window, if a loss of one micro-batch differs
    parameter: str | None  # the last parameter or buffer that differs: a wrong gradient spoils those before it
    details: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    error: float = 0.0  # the largest relative error that was within rounding
    parting: Parting | None = None
    cause: str | None = None

    def __bool__(self) -> bool:
        return self.verdict not in ("differs", "failed")

    def __str__(self) -> str:
        if self.parting is not None:
            lines = [f"differs from step {self.parting.step}", *self.parting.details, f"Likely cause: {self.cause}"]
        else:
            size = f" (relative error up to {self.error:.0e})" if self.verdict == "within rounding" else ""
            lines = [self.verdict + size, *(self.cause or "").splitlines()]
        if self.verdict != "failed":  # a traceback keeps its lines
            lines = [part for line in lines for part in textwrap.wrap(line, 100)]
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Result:
    layout: dict[str, Any]
    pipeline: Comparison  # the pipeline against one process that takes the same pieces as batches
    micro_batching: Comparison  # those pieces against whole global batches
    rung: int | None = None  # 1 to 4, or None if the step has not been checked or its micro-batches stay apart
    _verdict: str = ""
    _pieces: str | None = "micro-batches"  # None if they are the global batches

    @property
    def verdict(self) -> Verdict:
        """Return the pipeline's verdict, unless micro-batching is at fault. Splitting always changes the rounding."""
        return self.pipeline.verdict if self.micro_batching else self.micro_batching.verdict

    def __bool__(self) -> bool:
        return bool(self.pipeline and self.micro_batching)

    def __str__(self) -> str:
        name = ", ".join(f"{key}={value!r}" for key, value in self.layout.items()) or "the shared options"
        lines = textwrap.wrap(self._verdict, 100)
        if self._pieces is None and self.micro_batching:
            lines.append(f"The pipeline against whole batches in one process: {self.pipeline}")
        else:
            pieces = self._pieces or "batches"
            lines.append(f"The pipeline against the same {pieces} in one process: {self.pipeline}")
            lines.append(f"Those {pieces} against whole batches: {self.micro_batching}")
        body = "\n".join(lines)
        caveat = ", but whole batches were not compared" * (
            self.micro_batching.verdict == "not compared" and self._pieces is not None and bool(self)
        )
        return f"{name}: {self.verdict}{caveat}\n{textwrap.indent(body, '  ')}"


@dataclass(frozen=True, repr=False)
class Report:
    """A report is true if no layout differs or fails."""

    steps: int
    results: tuple[Result, ...]

    def __bool__(self) -> bool:
        return all(self.results)

    def __repr__(self) -> str:
        agreeing, steps = sum(map(bool, self.results)), f"{self.steps} step{'s' * (self.steps > 1)}"
        summary = f"Layouts that agree with one process over {steps}: {agreeing} of {len(self.results)}."
        return "\n".join([*map(str, self.results), summary])

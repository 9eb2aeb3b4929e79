"""The delays between attempts."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from .validation import validate_number


@dataclass(frozen=True, slots=True)
class Backoff:
    """The delays between connection attempts, in seconds. The first attempt is immediate.

    Args:
        initial: The first delay.
        factor: Each later delay is this many times longer.
        maximum: The longest delay, unless `initial` is longer.
        jitter: Each delay is shortened at random by up to this fraction.
        max_attempts: The client closes after this many consecutive failures. None retries forever.

    Raises:
        TypeError: An argument is not a number.
        ValueError: An argument is out of range.
    """

    initial: float = 0.02
    factor: float = 1.1
    maximum: float = 1.0
    jitter: float = 0.2
    max_attempts: int | None = None

    def __post_init__(self) -> None:
        validate_number("initial", self.initial, 0)
        validate_number("factor", self.factor, 1)
        validate_number("maximum", self.maximum, 0)
        validate_number("jitter", self.jitter, 0)
        if self.jitter > 1:
            raise ValueError(f"jitter must be a fraction from 0 to 1, not {self.jitter}")
        if self.max_attempts is not None:
            validate_number("max_attempts", self.max_attempts, 1, is_whole=True)

    def waits(self) -> Iterator[float]:
        """Yield the delays, without end."""
        delay = self.initial
        while True:
            yield self._apply_jitter(delay)
            delay = min(delay * self.factor, max(self.maximum, self.initial))

    def longest(self) -> float:
        """Return a delay at the upper limit, with jitter."""
        return self._apply_jitter(max(self.maximum, self.initial))

    def _apply_jitter(self, delay: float) -> float:
        return delay * (1 - self.jitter * random.random())

"""Limit the rate of rejected logins, over all tasks of a client."""

import copy
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from .._common.backoff import Backoff
from .._config.plan import HostTarget

MAX_REJECTED_LOGIN_DELAY = 60.0


class _Rejection(NamedTuple):
    """The consecutive rejected logins of one user at one address."""

    error: Exception
    login_count: int
    retry_at: float


class LoginThrottle:
    """Doubles the interval between logins while a host rejects a user's credentials.

    Providers block a client that repeats a rejected login: Supavisor does after 10 in 150 s.
    With the default backoff, this class allows at most 9 in that period.
    """

    def __init__(self, backoff: Backoff, clock: Callable[[], float] = monotonic) -> None:
        self._backoff = backoff
        self._clock = clock
        self._rejections: dict[tuple[str, str], _Rejection] = {}

    def begin_login(self, target: HostTarget) -> None:
        """Raise a copy of the last rejection if it is too early for a login at `target`."""
        if (rejection := self._rejections.get(_get_key(target))) is not None:
            if self._clock() < rejection.retry_at:
                raise copy.copy(rejection.error)
            # Until this login has a result, other tasks must not start one.
            retry_at = self._clock() + self._backoff.longest()
            self._rejections[_get_key(target)] = rejection._replace(retry_at=retry_at)

    def record_rejection(self, target: HostTarget, error: Exception) -> None:
        """Delay the next login at `target`, which has rejected the credentials with `error`."""
        previous = self._rejections.get(_get_key(target))
        previous_count = previous.login_count if previous else 0
        base_delay = self._backoff.longest()
        doubled_delay = min(base_delay * 2.0 ** min(previous_count, 32), MAX_REJECTED_LOGIN_DELAY)
        retry_at = self._clock() + max(base_delay, doubled_delay)
        self._rejections[_get_key(target)] = _Rejection(error, previous_count + 1, retry_at)

    def record_success(self, target: HostTarget) -> None:
        """Remove the limit for `target`."""
        self._rejections.pop(_get_key(target), None)

    def get_remaining_delay(self, target: HostTarget) -> float:
        """Return the seconds until a login at `target` is allowed."""
        rejection = self._rejections.get(_get_key(target))
        return max(rejection.retry_at - self._clock(), 0.0) if rejection else 0.0


def _get_key(target: HostTarget) -> tuple[str, str]:
    return target.address, target.user

"""The rate limit on rejected logins."""

import asyncpg
import pytest

from asyncpg_resilient import Backoff
from asyncpg_resilient._config.plan import HostTarget
from asyncpg_resilient._connect.login_throttle import LoginThrottle

TARGET = HostTarget("db:5432", None, {}, user="app")
ERROR = asyncpg.InvalidPasswordError("password authentication failed")


class ShortestBackoff(Backoff):
    """The default backoff, with the largest possible jitter each time."""

    def longest(self):
        return self.maximum * (1 - self.jitter)


def test_continuous_retries_stay_below_10_logins_in_150_seconds():
    now, login_times = 0.0, []
    throttle = LoginThrottle(ShortestBackoff(), lambda: now)
    while now < 1000:
        if throttle.get_remaining_delay(TARGET) == 0:
            throttle.begin_login(TARGET)
            throttle.record_rejection(TARGET, ERROR)
            login_times.append(now)
        now += 0.05
    assert all(
        tenth - first > 150 for first, tenth in zip(login_times, login_times[9:], strict=False)
    )
    assert login_times[-1] - login_times[-2] == pytest.approx(60, abs=0.1)


def test_begin_login_after_delay_admits_one_task():
    now = 0.0
    throttle = LoginThrottle(Backoff(), lambda: now)
    throttle.record_rejection(TARGET, ERROR)
    now += throttle.get_remaining_delay(TARGET)
    throttle.begin_login(TARGET)
    with pytest.raises(asyncpg.InvalidPasswordError, match="authentication failed"):
        throttle.begin_login(TARGET)


def test_rejection_delays_only_same_user_at_same_address_until_success():
    throttle = LoginThrottle(Backoff(jitter=0), lambda: 0.0)
    throttle.record_rejection(TARGET, ERROR)
    assert throttle.get_remaining_delay(TARGET) == 1
    assert throttle.get_remaining_delay(HostTarget("db:5432", None, {}, user="other")) == 0
    assert throttle.get_remaining_delay(HostTarget("other:5432", None, {}, user="app")) == 0
    throttle.record_success(TARGET)
    assert throttle.get_remaining_delay(TARGET) == 0

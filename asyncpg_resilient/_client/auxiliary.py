"""Sessions that a client opens outside its pool, for a lock or for an add-on."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from .._config.options import Options
from .._config.plan import ConnectPlan
from .._runtime.context import ClientState
from .lifecycle import ClientLifecycle

type PlanLoader = Callable[[], Awaitable[ConnectPlan]]


class AuxiliaryClient(ClientLifecycle):
    """A client without public methods, which closes no later than its parent.

    Args:
        parent: The user's open client.
        options: The options to start from.
        load_plan: Returns the hosts for each connection attempt.
        **overrides: Replacements for fields of `options`.
    """

    def __init__(
        self, parent: ClientLifecycle, options: Options, load_plan: PlanLoader, **overrides: Any
    ) -> None:
        overrides.setdefault("meters", [])
        options = dataclasses.replace(options, plan_loader=load_plan, commit_log=False, **overrides)
        super().__init__(options)
        self._parent = parent

    def start(self) -> None:
        super().start()
        self._parent.context.tasks.start_service(self._close_with_parent, f"auxiliary {id(self)}")

    async def _close_with_parent(self) -> None:
        try:
            await self.shutdown.wait_until_complete()
        finally:
            if self._parent.context.state >= ClientState.CLOSING:
                await self.shutdown.close(0)

    def synchronize_primary(self) -> None:
        """Move to the primary that the parent uses. If this client knows a later one, move both."""
        self.topology.adopt_primary(self._parent.topology)
        self._parent.topology.record_promotion(self.topology.primary)

    def set_min_size(self, min_size: int) -> None:
        """Change `min_size`. At 0, each session is closed as it becomes free."""
        if min_size != self.context.options.min_size:
            self.context.options.min_size = min_size
            if min_size == 0:
                self.pool.sizer.expire_sessions()
            self.pool.update_state()


def get_single_session_options() -> dict[str, Any]:
    """Return the overrides for a client with one session, which is never reset or replaced."""
    return {
        "is_pool": False,
        "init_size": 1,
        "min_size": 1,
        "max_size": 1,
        "max_queries": None,
        "max_lifetime": None,
        "max_inactive_connection_lifetime": 0,
        "acquire_timeout": None,
        "max_waiting": None,
        "reset": None,
    }


def restrict_to_primary(plan: ConnectPlan) -> ConnectPlan:
    """Return `plan` with a `target_session_attrs` that rejects each standby."""
    if plan.target_session_attrs == "read-write":
        return plan
    return dataclasses.replace(plan, target_session_attrs="primary")

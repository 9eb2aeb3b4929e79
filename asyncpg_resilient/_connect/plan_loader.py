"""Load the plan of a connection attempt: call the DSN function and read the certificates."""

import asyncio
from dataclasses import replace
from typing import Any

import asyncpg

from .._common.concurrency import call_handler
from .._common.errors import format_error
from .._config.options import Options
from .._config.plan import ConnectPlan, build_connect_plan, build_custom_connect_plan
from .._driver.tls_context import create_tls_context
from .shielding import shield_awaited_futures


async def load_plan(options: Options, use_listen_dsn: bool) -> ConnectPlan:
    """Return the current plan for `options.dsn`, or for `options.listen_dsn`."""
    if options.plan_loader is not None:
        return await options.plan_loader()
    dsn: Any = options.listen_dsn if use_listen_dsn else options.dsn
    if callable(dsn):
        dsn = await shield_awaited_futures(call_handler(dsn))
    arguments = dict(options.connect_kwargs)
    for name in ("timeout", "loop", *(("host", "port") if use_listen_dsn else ())):
        arguments.pop(name, None)
    if options.connect is not None:
        return build_custom_connect_plan(dsn, arguments)
    plan = build_connect_plan(dsn, arguments)
    return await _add_tls_context(plan) if plan.requires_tls else plan


async def _add_tls_context(plan: ConnectPlan) -> ConnectPlan:
    """Build the TLS context in a thread: loading certificates takes tens of milliseconds."""
    hosts = [target.arguments["host"] or "localhost" for target in plan.targets]
    first_target = plan.targets[0]
    arguments = {**first_target.arguments, "host": hosts}
    try:
        context = await asyncio.to_thread(
            create_tls_context, first_target.dsn, arguments, plan.uses_system_roots
        )
    except OSError as error:
        raise asyncpg.ClientConfigurationError(
            f"cannot load sslrootcert, sslcert, sslkey or sslcrl: {format_error(error)}"
        ) from error
    targets = [
        replace(target, arguments={**target.arguments, "ssl": context}) for target in plan.targets
    ]
    return replace(plan, targets=targets)

"""Load SQLAlchemy's pytest plugin, which replaces test collection in this directory."""

import pytest

pytest.register_assert_rewrite("sqlalchemy.testing.assertions")

from sqlalchemy.testing.plugin.pytestplugin import *  # noqa: E402, F403

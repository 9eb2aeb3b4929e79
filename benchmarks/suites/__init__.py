"""The benchmark cases. Each module of this package is a suite, and has a list named `CASES`."""

import importlib
import pkgutil


def list_suites():
    """Return the names of the suites."""
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load_cases(suite):
    """Import the suite with this name, and return its cases."""
    return importlib.import_module(f"{__name__}.{suite}").CASES

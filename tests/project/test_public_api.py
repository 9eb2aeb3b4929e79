"""The public names and signatures match public_api.txt, so that a change is visible in review.

After an intended change, `make api-snapshot` rewrites the file by running this module.
"""

import enum
import importlib
import inspect
import pkgutil
import re
import typing
from annotationlib import Format, get_annotations
from pathlib import Path

import asyncpg_resilient

SNAPSHOT_PATH = Path(__file__).with_name("public_api.txt")
PUBLIC_SPECIAL_METHODS = {
    "__aenter__",
    "__aexit__",
    "__aiter__",
    "__anext__",
    "__await__",
    "__call__",
    "__enter__",
    "__exit__",
    "__init__",
    "__iter__",
}


def iter_public_modules(module=asyncpg_resilient):
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from iter_public_modules(
                importlib.import_module(f"{module.__name__}.{child.name}")
            )


def get_exports():
    """Return the objects that the public modules list in `__all__`, by qualified name."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in iter_public_modules()
        for name in sorted(module.__all__)
    }


def get_public_members(cls, exported_classes):
    """Return the members of `cls` by name, without those that an exported base class lists."""
    listed_bases = {
        ancestor for base in cls.__mro__[1:] if base in exported_classes for ancestor in base.mro()
    }
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("asyncpg_resilient") and base not in listed_bases:
            members |= dict.fromkeys(get_annotations(base, format=Format.STRING)) | vars(base)
    return {
        name: member
        for name, member in sorted(members.items())
        if not name.startswith("_") or name in PUBLIC_SPECIAL_METHODS
    }


def iter_public_objects():
    """Yield the qualified name and the value of each export and of each of its members."""
    exports = get_exports()
    exported_classes = {value for value in exports.values() if inspect.isclass(value)}
    for name, value in exports.items():
        yield name, value
        if inspect.isclass(value):
            for member_name, member in get_public_members(value, exported_classes).items():
                yield f"{name}.{member_name}", member


def get_function(value):
    """Return the function behind a function, method or property, and None for other values."""
    function = getattr(value, "fget", None) or getattr(value, "__func__", value)
    return function if inspect.isfunction(function) else None


def format_object(name, value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__bases__ if base is not object]
        return f"class {name}({', '.join(bases)})".removesuffix("()")
    if isinstance(value, enum.Enum):
        return f"{name} = {value.value!r}"
    if function := get_function(value):
        signature = inspect.signature(function, annotation_format=Format.STRING)
        text = re.sub(" at 0x[0-9a-f]+", "", signature.format(quote_annotation_strings=False))
        if isinstance(value, property):
            return f"property {name}{text}"
        return f"{'async ' if inspect.iscoroutinefunction(function) else ''}def {name}{text}"
    return name


def format_snapshot():
    return "".join(f"{format_object(name, value)}\n" for name, value in iter_public_objects())


def test_public_api_matches_snapshot():
    assert format_snapshot() == SNAPSHOT_PATH.read_text(), "if intended, run `make api-snapshot`"


def test_get_type_hints_resolves_each_public_function_and_class():
    errors = {}
    for name, value in iter_public_objects():
        if annotated := value if inspect.isclass(value) else get_function(value):
            try:
                typing.get_type_hints(annotated)
            except (NameError, TypeError) as error:
                errors[name] = error
    assert errors == {}


if __name__ == "__main__":
    SNAPSHOT_PATH.write_text(format_snapshot())

"""Decide whether the input or output of a COPY can be used again for a retry."""

import functools
import os
from collections.abc import Callable
from typing import Any


def is_regular_file_path(path: Any) -> bool:
    """Return True for the path of a regular file. A pipe cannot be read or written again."""
    return isinstance(path, str | bytes | os.PathLike) and os.path.isfile(path)


class CopyOutputTracker:
    """Records whether COPY has written to the user's output.

    Attributes:
        output: What to pass to asyncpg in place of the user's output.
    """

    def __init__(self, output: Any) -> None:
        self._original_output = output
        self._has_written = False
        if hasattr(output, "write"):
            self.write = functools.partial(self._forward_data, output.write)
            output = self
        elif callable(output):
            output = functools.partial(self._forward_data, output)
        self.output = output

    def _forward_data[T](self, write: Callable[[bytes], T], data: bytes) -> T:
        self._has_written = True
        return write(data)

    def is_replayable(self) -> bool:
        """Return True if a retry would not repeat any output."""
        if self.output is self._original_output:
            return is_regular_file_path(self._original_output)  # asyncpg truncates the file
        return not self._has_written

"""The closure of a step."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._step_arguments import apply_corrections, is_corrected
from ._task import TaskContext
from ._threads import call_function
from ._value_codec import encode_value
from .errors import ToolError


class Step:
    """It is kept until the step's result is logged, since it may be retried."""

    __slots__ = ("args", "context", "described_args", "error", "fixed_arguments", "function")

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[object],
        described_args: dict[str, Any] | None,
        fixed_arguments: Mapping[str, Any] | None,
    ) -> None:
        """`described_args` is `None` if the log has other arguments than `args`.

        Those are `fixed_arguments`, unless `function` reads a correction of them from its task.
        """
        self.fixed_arguments = fixed_arguments
        self.function, self.args, self.described_args = function, args, described_args
        self.error: Exception | None = None
        """What the last attempt raised."""
        self.context = contextvars.copy_context()

    async def run(self, task: TaskContext, has_changed_arguments: bool) -> object:
        """Makes one attempt, and returns the logged form of its result."""
        self.error = None
        args = self.args
        if has_changed_arguments and self.described_args is not None:
            try:
                args = apply_corrections(args, self.described_args, task.arguments)
            except Exception as error:
                raise ToolError(str(error), type="InvalidArguments", no_effect=True) from error
        if (
            has_changed_arguments
            and self.fixed_arguments is not None
            and is_corrected(self.fixed_arguments, task.arguments)
        ):
            message = "the step cannot use corrected arguments: it needs `reads_arguments`"
            raise ToolError(message, type="InvalidArguments", no_effect=True)
        try:
            return encode_value(await call_function(self.function, *args))
        except Exception as error:
            self.error = error
            raise

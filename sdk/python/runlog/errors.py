"""The exceptions that this package raises, and those that your code raises to it."""

from __future__ import annotations

from typing import Any


class RunlogError(Exception):
    """The base class of this package's exceptions."""


class RpcError(RunlogError):
    """A call to the server failed. Branch on the class and on `reason`, never on the text."""

    def __init__(self, message: str, code: str = "Unknown", reason: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        """The gRPC code, such as `NotFound`."""
        self.reason = reason
        """The server's reason, such as `RUN_EXISTS`."""


class InvalidArgumentError(RpcError):
    pass


class NotFoundError(RpcError):
    pass


class AlreadyExistsError(RpcError):
    pass


class FailedPreconditionError(RpcError):
    pass


class PermissionDeniedError(RpcError):
    pass


class UnauthenticatedError(RpcError):
    pass


class ResourceExhaustedError(RpcError):
    pass


class UnavailableError(RpcError):
    """No server answered within `retry_timeout`. The request may have taken effect."""


def build_rpc_error(message: str, code: str, reason: str | None) -> RpcError:
    classes = {cls.__name__: cls for cls in RpcError.__subclasses__() if cls.__module__ == __name__}
    return classes.get(f"{code}Error", RpcError)(message, code, reason)


class UnsupportedFeatureError(RunlogError):
    """An agent framework asked for a feature that runlog cannot provide. The message names it."""


class RunFailedError(RunlogError):
    """A run ended with an outcome other than `success`."""

    def __init__(self, name: str, kind: str, reason: str, value: Any = None) -> None:
        super().__init__(name, kind, reason)
        self.name = name
        """The run's id, or for a child its agent."""
        self.kind, self.reason, self.value = kind, reason, value

    def __str__(self) -> str:
        return f"run {self.name!r} ended as {self.kind}: {self.reason}"


class RunParkedError(RunlogError):
    """A run cannot continue under the present code. It stays open, and resumes after a fix."""

    def __init__(self, run_id: str, reason: str) -> None:
        super().__init__(run_id, reason)
        self.run_id, self.reason = run_id, reason

    def __str__(self) -> str:
        return f"run {self.run_id!r} is parked: {self.reason}"


class Park(BaseException):
    """Raise it in a durable function to park the run instead of failing it."""


class CallError(RunlogError):
    """A step, tool call or model call failed. `type` is the name that the log has for the error."""

    # For a restored exception whose attributes the log does not have.
    retryable = False
    no_effect = False

    def __init__(self, message: str, *, type: str | None = None, retryable: bool = False) -> None:
        super().__init__(message)
        self.type = type or self.__class__.__name__
        self.retryable = retryable
        """For a provider, or a step with `at_least_once`: another attempt could succeed."""


class ToolError(CallError):
    """Raise it with `no_effect` if the call changed nothing, so that a repeat needs no approval."""

    def __init__(
        self,
        message: str,
        *,
        type: str | None = None,
        retryable: bool = False,
        no_effect: bool = False,
    ) -> None:
        super().__init__(message, type=type, retryable=retryable)
        self.no_effect = no_effect


class OutcomeUnknownError(ToolError):
    """An at-most-once call started and its worker was lost, so it may have taken effect."""


class ToolTimeoutError(ToolError):
    """A call exceeded its `timeout`. It may have taken effect."""


class ApprovalDeniedError(ToolError):
    """A person denied the call, which did not run."""


class QuestionExpiredError(ToolError):
    """Nobody answered `ask_user` before its expiry."""


class ModelError(CallError):
    """A model call failed, after the server's retries."""


def build_tool_error(error_type: str, message: str) -> ToolError:
    classes = {
        "OutcomeUnknown": OutcomeUnknownError,
        "Timeout": ToolTimeoutError,
        "ApprovalDenied": ApprovalDeniedError,
        "QuestionExpired": QuestionExpiredError,
    }
    return classes.get(error_type, ToolError)(message, type=error_type)

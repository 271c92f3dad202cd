"""How a run ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, Self, cast

from . import v1
from ._exception_codec import decode_exception
from ._serialization import dump_json
from .errors import RunFailedError

OutcomeKind = Literal[
    "success",
    "no_solution",
    "invalid_input",
    "blocked",
    "failed",
    "timeout",
    "budget_exceeded",
    "cancelled",
]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    run_id: str
    kind: OutcomeKind
    value: Any
    reason: str | None
    ledger: v1.Ledger
    """What the run and its children have spent."""
    failed_items: int = 0
    """The items of its maps that failed under `on_error: continue`. `retry` repeats them."""

    @classmethod
    def _from_run(cls, run: v1.Run) -> Self:
        assert run.outcome
        return cls(
            run_id=run.run_id,
            kind=cast(OutcomeKind, run.outcome.kind),
            value=run.outcome.value,
            reason=run.outcome.reason,
            ledger=run.ledger or v1.Ledger(),
            failed_items=run.failed_items,
        )

    @property
    def text(self) -> str:
        """The answer: the `text`, `answer` or `candidate` of `value`, or else `value` itself.

        A run that did not succeed and has no answer raises as `unwrap` does.
        """
        fields = self.value if isinstance(self.value, dict) else {}
        answers = (fields.get(name) for name in ("text", "answer", "candidate"))
        answer = next((answer for answer in answers if answer is not None), None)
        if answer is None:
            answer = self.unwrap()
        return answer if isinstance(answer, str) else dump_json(answer)

    @property
    def output(self) -> Any:
        """The answer that matches the agent's `output_schema`. It raises as `unwrap` does."""
        value = self.unwrap()
        if not (isinstance(value, dict) and "output" in value):
            raise ValueError(f"run {self.run_id!r} has no output: its agent sets no output_schema")
        return value["output"]

    def unwrap(self) -> Any:
        """Returns `value` after `success`.

        Otherwise it raises the exception that ended the run's function, if this process has
        imported its class, or else `RunFailedError`.
        """
        if self.kind == "success":
            return self.value
        raise build_run_error(self.run_id, self.kind, self.reason, self.value)


def build_run_error(name: str, kind: str, reason: str | None, value: Any) -> Exception:
    error = RunFailedError(name, kind, reason or "", value)
    has_exception = kind == "failed" and isinstance(value, dict)
    return decode_exception(value.get("error"), error) if has_exception else error

"""Defines `explain`, which says why a call fails, and gives the fix where one is proved."""

import sys
from collections.abc import Callable
from typing import Any

from .._align.options import Axes
from .._models.any_size import Follow, method_of


def explain(
    fn: Callable[..., Any] | BaseException | None = None,
    /,
    *args: Any,
    dims: Axes | None = None,
    follow: Follow = (),
    **kwargs: Any,
) -> str:
    """Say why an error was raised, or why a call fails, rounds its size or depends on its batch.

    `explain()` takes the last error of a REPL or a notebook, and `explain(error)` one that was
    caught. `explain(fn, *args, **kwargs)` makes the call. A `Cause:` or a `Fix:` line appears only
    where an experiment proves it. The experiments run on copies, so the model does not change.

    Args:
        fn: An exception, a module, or one of a module's methods.
        *args: The call's arguments.
        dims: As in `size_rule`.
        follow: As in `size_rule`.
        **kwargs: The call's keyword arguments.

    Raises:
        TypeError: `fn` is no exception, module or method, or the call lacks an argument.
        ValueError: There is no last error.

    Examples:
        >>> print(explain(torch.nn.PixelUnshuffle(8), torch.ones(1, 3, 13, 16)).splitlines()[-1])
            shapesafe.any_size(model, torch.rand(1, 3, 16, 16))
    """
    # The machinery is imported on first use, to keep `import shapesafe` quick.
    from . import stages
    from .replay import ReplayableCall

    if fn is None or isinstance(fn, BaseException):
        error = fn or kwargs.pop("error", None) or sys.exc_info()[1] or vars(sys).get("last_value")
        if args or kwargs or dims is not None or follow:
            raise TypeError("explain() takes an error alone, or a model with its arguments.")
        if not isinstance(error, BaseException):
            raise ValueError(
                "There is no error to explain. Call explain() after one, in a REPL or a notebook, "
                "or pass the exception. For a script, use: shapesafe run script.py"
            )
        lines = list(stages.within_time(stages.explain_error(error)))
        return "\n".join(lines) or stages.not_ours(error)
    module, method = method_of("explain", fn)
    call = ReplayableCall.of(module, method, args, kwargs)
    return "\n".join(stages.explain_call(call, dims, follow))

"""Finds a private name, so that losing one never breaks `import shapesafe`."""

import operator
from typing import Any, NoReturn

import torch


def private(path: str, fallback: Any = None) -> Any:
    """Return `torch.<path>`. If torch lacks it, return `fallback`, or a function that raises.

    A name that only buys speed must have a fallback.
    """
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise RuntimeError(
                f"This feature of shapesafe needs torch.{path}, which torch {torch.__version__} "
                "does not have. Upgrade shapesafe, or install an earlier torch."
            )

        return missing if fallback is None else fallback

"""Where torch and shapesafe lie, so that a message can point past them, at the user's own line."""

import os
import sys
from pathlib import Path

import torch

LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def users_line() -> tuple[tuple[str, int], int]:
    """Its file and number, and its `stacklevel` for this function's caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    return (frame.f_code.co_filename, frame.f_lineno), level

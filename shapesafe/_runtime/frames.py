"""Finds the user's own line in the stack, past torch's frames and ours."""

import os
import sys
from pathlib import Path

import torch

LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def users_line() -> tuple[tuple[str, int], int]:
    """Return the file and number of the user's line, and the `stacklevel` that points at it."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    return (frame.f_code.co_filename, frame.f_lineno), level

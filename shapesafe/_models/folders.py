"""Where torch and shapesafe lie, so that a message can point past them, at the user's own line."""

import os
from pathlib import Path

import torch

LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")

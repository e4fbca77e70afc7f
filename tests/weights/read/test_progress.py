import io
import itertools
import sys

import pytest
import torch

from shapesafe._weights.errors import MaterializeError
from shapesafe._weights.read import jobs, reader
from tests.weights.read.sources import load_all, nothing_left_open

SOURCE = {"w": torch.ones(1000)}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch, tmp_path):
    """What a load of four batches writes to `stream`, if the clock moves by `tick` a look."""

    def run(stream, tick, source=SOURCE, **options):
        clock = itertools.count(0, tick)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(jobs, "BATCH_BYTES", 1024)
        monkeypatch.setattr(reader, "monotonic", lambda: next(clock))
        monkeypatch.setattr(sys, "stderr", stream)
        with nothing_left_open(tmp_path):
            load_all(source, **options)
        return stream.getvalue()

    return run


def test_a_long_load_on_a_terminal_shows_a_moving_bar(shown):
    text = shown(Terminal(), 0.6)
    assert "Loading weights" in text and "2.0/4.0 kB" in text and "4.0/4.0 kB" in text


def test_a_short_load_a_pipe_and_progress_false_are_silent(shown):
    assert shown(Terminal(), 0.01) == ""
    assert shown(io.StringIO(), 5) == ""
    assert shown(Terminal(), 5, progress=False) == ""


def test_progress_true_shows_the_bar_anywhere(shown):
    assert "4.0/4.0 kB" in shown(io.StringIO(), 0, progress=True)


def test_a_failure_gives_the_cursor_back(shown):
    terminal = Terminal()
    with pytest.raises(MaterializeError):
        shown(terminal, 5, {"w": torch.full((1000,), 1e9)}, dtype=torch.float16)
    assert terminal.getvalue().rindex("\x1b[?25h") > terminal.getvalue().rindex("\x1b[?25l")

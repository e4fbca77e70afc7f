"""Presses Ctrl-C at a chosen line."""

import sys


def interrupted_at(line, call, counts=lambda code: True):
    """True if `call` was stopped at that line, of those that it runs in code that `counts`."""

    def trace(frame, event, argument):
        nonlocal line
        if not counts(frame.f_code):
            return None
        if event == "line" and (line := line - 1) == 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False

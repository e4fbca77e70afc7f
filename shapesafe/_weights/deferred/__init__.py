"""Builds tensors with no memory, and records how to make their values later.

A deferred tensor is an ordinary meta tensor whose *storage* carries a history of the operators
that wrote it. Views, `.data` and `Parameter` subclasses share a storage, so they need no care.
"""

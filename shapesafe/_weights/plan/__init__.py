"""Decides where each value comes from. Each step takes a `Plan`, and gives a fuller one."""

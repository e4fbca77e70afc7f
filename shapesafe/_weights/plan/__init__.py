"""Decides where each value comes from. Each step takes a `LoadPlan`, and gives a fuller one."""

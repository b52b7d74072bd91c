"""Cutting a runnable module out of a model.

The module runs the model's own `forward` on a copy, and stops after the last output. What it does
not need is *absent*: a tensor with a shape and no values. Saved modules refer to the classes and
functions in this package by name, so those names and their attributes stay.
"""

"""A module that repeats a traced run, and knows for which calls that is right.

Saved modules refer to the classes and functions in this package by name, so those names and their
attributes stay.
"""

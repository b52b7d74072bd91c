"""Decides what a trace calls, and with which arguments.

`target.py` finds the module or function to run. `arguments.py` chooses the example input: the one
that the user gave, one that the model declares (`declared.py`), or placeholders for a symbolic run.
For a transformers model, `conventions.py` searches for one. `example.py` turns the choice into
tensors.
"""

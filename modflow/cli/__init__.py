"""The `modflow` command.

`parser.py` and `values.py` read the arguments. `models.py` builds the model, with `hub.py`,
`hub_config.py` and `unfilled.py`; only these four import torch. `main.py` traces the model, and
prints the graph or an answer from `questions.py`.
"""

"""Port weights between two implementations of one model, and find where they diverge.

`analysis/matching/` pairs the layers. This package acts on the pairs:

- `results.py` defines `Match`, `Comparison` and `Divergence`, and does not import torch.
- `conversion.py` makes the second model's state dict.
- `comparing.py` runs both models and finds the first divergence. It takes their arguments from
  `inputs.py` and the tensors to compare from `checks.py`. `watching.py` catches those tensors, and
  `distance.py` measures how far they are apart. `report.py` words the result.
"""

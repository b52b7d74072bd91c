"""Find which positions of the input reach which elements: samples, time steps and pixels.

Both questions run the model again, mostly on shapes alone, and follow the positions through each op
by a rule for that op. The values of the weights play no part, so a zero weight or a dead ReLU hides
nothing. Only masks and indices are read.

- `states.py` defines what is known of one tensor, and `algebra.py` the few ways to combine that.
- `rules/` describes each op in those terms, and `follower.py` applies the rules during a run.
- `mixing.py` and `fields.py` ask the two questions, with inputs from `inputs.py`. `blame.py` finds
  the op that is at fault for a mixing.
- `results.py` defines the answers, and does not import torch.
"""

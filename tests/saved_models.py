"""The models behind `data/modules-version1.pt`. That file names these classes, so they stay."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Result:
    logits: torch.Tensor
    state: torch.Tensor


def doubled(module, args, result):
    return 2 * result


class Ranked(nn.Module):
    def forward(self, x):
        return x.tanh() if x.dim() == 3 else x


class Everything(nn.Module):
    """It makes a trace use each kind of object that a saved module can hold."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(8, 2)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.a.register_forward_hook(doubled)

    def encode(self, x):
        return self.b(self.a(x))

    def forward(self, x, mask, activation=None):
        y = self.a(x)
        y[:, 0] = 0
        if not mask.all():
            y = y * mask[..., None]
        z, (state, _) = self.lstm(self.b(y))
        logits = self.c(torch.cat([z, z.relu()], -1))
        return Result(activation(logits) if activation else logits, state)


def cases():
    """For each saved module: the model that it is made from, and how."""
    import modflow

    torch.manual_seed(0)
    model, x = Everything().eval(), torch.randn(2, 3, 4)
    mask = torch.tensor([[True, True, False]] * 2)
    traced = modflow.trace(model, input_data=(x, mask))
    with_function = modflow.trace(model, input_data=(x, mask, torch.sigmoid))
    method = modflow.trace(model.encode, input_data=x)
    plain = nn.Sequential(model.b, Ranked())
    edited = modflow.trace(plain, input_data=x)
    edited.graph.find_nodes(op="call_method", target="tanh")[0].target = "exp"
    return {
        "model": model,
        "x": x,
        "mask": mask,
        "head": traced.extract(["a", "b"]),
        "tail": traced.extract("<output:logits>", inputs="a"),
        "method part": method.extract("b"),
        "replay": traced.graph_module(),
        "replay with a function": with_function.graph_module(),
        "method replay": method.graph_module(),
        "symbolic replay": modflow.trace(plain, run="symbolic").graph_module(),
        "edited replay": edited.graph_module(),
    }

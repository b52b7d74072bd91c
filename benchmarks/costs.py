"""Multiply-adds beside published figures and torch's counter: python -m benchmarks.costs

Exits with 1 unless every torchvision classifier matches the figure that its weights publish.
"""

import statistics
import sys
from copy import deepcopy

import torch
from torch.utils.flop_counter import FlopCounterMode

import modflow
from benchmarks import speed


def published():
    """The classifiers whose billions of multiply-adds, to three decimals, are not as published."""
    from torchvision import models

    names, wrong = models.list_models(models), []
    for name in names:
        weights = models.get_model_weights(name).DEFAULT
        size = weights.transforms().crop_size[0]
        options = {"image_size": size} if name.startswith("vit") else {}
        with torch.device("cpu" if name.startswith("regnet") else "meta"):  # it computes its widths
            options |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
            model = models.get_model(name, **options)
        found = modflow.layer_graph(model, (1, 3, size, size)).graph["macs"] / 1e9
        if abs(found - weights.meta["_ops"]) > 0.00051:
            wrong.append(f"{name}: {found:.3f}, published {weights.meta['_ops']}")
    print(f"{len(names) - len(wrong)} of {len(names)} classifiers match", *wrong, sep="\n")
    return wrong


def beside_the_counter():
    print("| model | modflow | `FlopCounterMode` on `meta` | times faster |\n|---|---:|---:|---:|")
    ratios = []
    for name in (*speed.VISION, *speed.TEXT):
        model, x = speed.build(name)
        weightless, shape_only = deepcopy(model).to("meta").requires_grad_(False), x.to("meta")

        def count(model=weightless, x=shape_only):
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                model(x)
            return counter.get_total_flops()

        def trace(model=model, x=x):
            return modflow.layer_graph(model, input_data=x).graph["macs"]

        try:
            count()
        except RuntimeError:  # the model reads values, which `meta` has not
            print(f"| {name} | | fails | |")
            continue
        trace()
        own, other = speed.seconds(trace, 11), speed.seconds(count, 5)
        ratios.append(other / own)
        print(f"| {name} | {own * 1000:.1f} ms | {other * 1000:.1f} ms | {other / own:.1f} |")
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.1f} |")


if __name__ == "__main__":
    beside_the_counter()
    sys.exit(bool(published()))

"""Speed and memory beside the peers, in one run: python -m benchmarks.speed [SECTION ...]

Every figure is a median of whole calls, and no call reuses a result of an earlier one.
"""

import argparse
import gc
import os
import platform
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from copy import deepcopy

import torch
from torch import nn

import modflow
from benchmarks.isolation import alone

IMAGE = (1, 3, 224, 224)
VISION = ("resnet18", "resnet50", "densenet201", "efficientnet_b4", "vit_b_16", "swin_t")
TEXT = ("BertModel", "GPT2Model")


def seconds(call, repeats):
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_megabytes(call):
    """How far the call raises this process's resident memory, as Linux reports it."""

    def read(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024

    gc.collect()
    with open("/proc/self/clear_refs", "w") as marks:
        marks.write("5")  # resets the high-water mark
    before = read("VmRSS")
    call()
    return read("VmHWM") - before


def build(name):
    if name in VISION:
        import torchvision

        return torchvision.models.get_model(name).eval(), torch.randn(IMAGE)
    import transformers

    cls = getattr(transformers, name)
    return cls(cls.config_class(use_cache=False)).eval(), torch.randint(1000, (1, 128))


def time_tool(tool):
    """By model: the time on whichever device is faster for the tool, or None if it fails."""
    if tool != "modflow":
        peer = __import__(tool)
    calls = {
        "modflow": lambda model, x: modflow.layer_graph(model, input_data=x),
        "torchview": lambda model, x: peer.draw_graph(
            model, input_data=x, depth=99, device=x.device
        ),
        "torchlens": lambda model, x: peer.trace(model, x),
    }
    best = {}
    for name in (*VISION, *TEXT):
        model, x = build(name)
        times = []
        for device in ("cpu",) if tool == "modflow" else ("cpu", "meta"):
            given = deepcopy(model).to(device), x.to(device)
            try:
                calls[tool](*given)  # imports and other first-call costs are no tool's figure
            except Exception:
                continue
            repeats = {"modflow": 15, "torchview": 5, "torchlens": 1}[tool]
            times.append(seconds(lambda given=given: calls[tool](*given), repeats))
        best[name] = min(times, default=None)
    return best


def peers():
    times = {tool: alone(time_tool, tool) for tool in ("modflow", "torchview", "torchlens")}
    print("| model | modflow | torchview | torchlens | times faster |\n|---|---:|---:|---:|---:|")
    ratios = []
    for name in (*VISION, *TEXT):
        own, *others = (times[tool][name] for tool in times)
        ratios.append(min(filter(None, others)) / own)
        cells = (f"{each * 1000:,.1f} ms" if each else "fails" for each in (own, *others))
        print(f"| {name} | {' | '.join(cells)} | {ratios[-1]:.1f} |")
    print(f"| geometric mean | | | | {statistics.geometric_mean(ratios):.1f} |")


def start():
    model = "import torchvision; model = torchvision.models.resnet18(); "
    scripts = {
        "modflow": f"import modflow; {model}print(modflow.layer_graph(model, {IMAGE}))",
        "torchview": f"import torchview; {model}"
        f"print(torchview.draw_graph(model, input_size={IMAGE}).visual_graph)",
    }
    times = {name: [] for name in scripts}
    for _ in range(5):
        for name, script in scripts.items():
            command = [sys.executable, "-c", script]
            times[name].append(seconds(lambda c=command: subprocess.check_output(c), 1))
    own, other = map(statistics.median, times.values())
    print(f"start to printed ResNet-18: {own:.2f} s, torchview {other:.2f} s, {own / other:.2f}x")


def measure_llama():
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=126,
        hidden_size=16384,
        intermediate_size=53248,
        num_attention_heads=128,
        num_key_value_heads=8,
        vocab_size=128256,
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).eval()
    ids = torch.randint(1000, (1, 128))
    memory = peak_megabytes(lambda: modflow.layer_graph(model, input_data=ids))
    own = seconds(lambda: modflow.layer_graph(model, input_data=ids), 5)
    return own, memory, seconds(lambda: torch.export.export(model, (ids.to("meta"),)), 1)


def llama():
    own, memory, export = alone(measure_llama)
    print(f"Llama-405B: {own:.2f} s, {memory:.0f} MB; export {export:.1f} s, {export / own:.0f}x")


class Stream(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def measure_depth(depth):
    modflow.layer_graph(Stream(2), (1, 32), run="shapes").to_text()
    model = Stream(depth)

    def call():
        return modflow.layer_graph(model, (1, 32)).to_text()

    return peak_megabytes(call), seconds(call, 1 if depth > 10_000 else 5)


def depth():
    earlier = None
    for layers in (1000, 10_000, 100_000):
        memory, took = alone(measure_depth, layers)
        growth = (
            f"; {took / earlier[1]:.1f}x time, {memory / earlier[0]:.1f}x memory" if earlier else ""
        )
        print(f"{layers:,} layers: {took:.2f} s, {memory:.0f} MB{growth}")
        earlier = memory, took


class Loop(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.cell, self.head, self.steps = nn.Linear(8, 8), nn.Linear(8, 8), steps

    def forward(self, x):
        states = [x := self.cell(x) for _ in range(self.steps)]
        return self.head(torch.stack(states)), torch.stack(states)


def measure_loop(steps):
    graph = modflow.layer_graph(Loop(steps), (1, 8))
    return graph.view(reduce=False).number_of_edges(), seconds(lambda: graph.view(reduce=False), 5)


def loop():
    for steps in (1000, 10_000):
        edges, took = alone(measure_loop, steps)
        print(f"unreduced view of a stacked loop, {steps:,} steps, {edges:,} edges: {took:.3f} s")


def measure_endless(name):
    step = {
        "ops": lambda x: x + 1,
        "shapes": lambda x: x.shape and x,
        "doubling": lambda x: torch.cat([x, x]),
        "appending": lambda x: torch.cat([x, x[:1]]),
    }[name]

    def forward(self, x):
        while True:
            x = step(x)

    model, start = type("Endless", (nn.Module,), {"forward": forward})(), time.perf_counter()

    def call():
        with suppress(modflow.LimitError):
            modflow.layer_graph(model, (2, 8))

    return peak_megabytes(call), time.perf_counter() - start


def endless():
    for name in ("ops", "shapes", "doubling", "appending"):
        memory, took = alone(measure_endless, name)
        print(f"refusing an endless forward ({name}): {took:.1f} s, {memory:.0f} MB")


def measure_batch(size):
    model, _ = build("resnet50")

    def call():
        return modflow.layer_graph(model, (size, *IMAGE[1:]))

    return peak_megabytes(call), seconds(call, 21)


def batch():
    for size in (1, 256):
        memory, took = alone(measure_batch, size)
        print(f"ResNet-50 at batch {size}: {took * 1000:.1f} ms, {memory:.1f} MB")


def imports():
    for arguments in (["-c", "import modflow"], ["-m", "modflow", "--help"]):
        command = [sys.executable, "-X", "importtime", *arguments]
        imported = subprocess.run(command, capture_output=True, text=True).stderr.split()
        took = seconds(lambda c=command: subprocess.run(c, capture_output=True), 5)
        print(f"python {' '.join(arguments)}: {took:.2f} s, imports torch: {'torch' in imported}")


SECTIONS = {
    section.__name__: section
    for section in (peers, start, llama, depth, loop, endless, batch, imports)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    for name in chosen:
        print(flush=True)
        SECTIONS[name]()

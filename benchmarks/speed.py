"""Measure speed and memory: python -m benchmarks.speed [SECTION ...]

Each section prints one table or a few lines for docs/benchmarks.md. Other tools are measured in the
same run as modflow. A time is a median of whole calls, and no call reuses a result of an earlier
one, apart from what torch's schemas say of an op and its arguments. The functions named
`measure_...` run in a process of their own.
"""

import argparse
import compileall
import gc
import os
import platform
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from copy import deepcopy
from functools import partial

import torch
from torch import nn

import modflow
from benchmarks.isolation import alone

IMAGE = (1, 3, 224, 224)
VISION = ("resnet18", "resnet50", "densenet201", "efficientnet_b4", "vit_b_16", "swin_t")
TEXT = ("BertModel", "GPT2Model")
LIBRARY_MODELS = (
    "torchvision:vit_h_14",
    "torchvision:resnet50",
    "torchvision:regnet_y_128gf",
    "timm:convnext_xxlarge",
    "timm:vit_large_patch14_clip_224",
)


def seconds(call, repeats):
    """Return the median wall time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_megabytes(call):
    """Return how far the call raises this process's resident memory, as Linux reports it."""

    def read(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024

    gc.collect()
    with open("/proc/self/clear_refs", "w") as marks:
        marks.write("5")  # This resets the high-water mark.
    before = read("VmRSS")
    call()
    return read("VmHWM") - before


def build(name):
    """Return a model from `VISION` or `TEXT` with random weights, and an input for it."""
    if name in VISION:
        import torchvision

        return torchvision.models.get_model(name).eval(), torch.randn(IMAGE)
    import transformers

    cls = getattr(transformers, name)
    return cls(cls.config_class(use_cache=False)).eval(), torch.randint(1000, (1, 128))


def time_tools(tools, rounds):
    """Return each tool's median time by model, or None for a model on which the tool fails.

    The tools take turns, so that a slow spell of the machine hits them alike. Another tool is timed
    both on the CPU and on `meta`, and gets the better of the two times.
    """
    peer = __import__(tools[-1])
    calls = {
        "modflow": lambda model, x: modflow.layer_graph(model, input_data=x),
        "torchview": lambda model, x: peer.draw_graph(
            model, input_data=x, depth=99, device=x.device
        ),
        "torchlens": lambda model, x: peer.trace(model, x),
    }
    best = {tool: {} for tool in tools}
    for name in (*VISION, *TEXT):
        model, x = build(name)
        working = {}
        for tool in tools:
            for device in ("cpu",) if tool == "modflow" else ("cpu", "meta"):
                call = partial(calls[tool], deepcopy(model).to(device), x.to(device))
                with suppress(Exception):
                    call()  # A warm-up, so that lazy imports are not timed.
                    working[call] = tool
        turns = [[seconds(call, 1) for call in working] for _ in range(rounds)]
        medians = list(
            zip(working.values(), map(statistics.median, zip(*turns, strict=True)), strict=True)
        )
        for tool in tools:
            best[tool][name] = min((took for each, took in medians if each == tool), default=None)
    return best


def peers():
    """Compare the time of a trace with that of torchview and torchlens."""
    # torchlens leaves its patches on torch, which would slow down the other two.
    times = alone(time_tools, ("modflow", "torchview"), 11) | alone(time_tools, ("torchlens",), 1)
    print("| model | modflow | torchview | torchlens | times faster |\n|---|---:|---:|---:|---:|")
    ratios = []
    for name in (*VISION, *TEXT):
        own, *others = (times[tool][name] for tool in times)
        ratios.append(min(filter(None, others)) / own)
        cells = (f"{each * 1000:,.1f} ms" if each else "fails" for each in (own, *others))
        print(f"| {name} | {' | '.join(cells)} | {ratios[-1]:.1f} |")
    print(f"| geometric mean | | | | {statistics.geometric_mean(ratios):.1f} |")


def start():
    """Compare with torchview the time from starting Python to a printed ResNet-18."""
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
    """Return the time and memory of tracing a weightless Llama-405B, and `torch.export`'s time."""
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
    """A residual stream, in which every layer feeds all later ones."""

    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def measure_depth(depth):
    """Return the memory and time of tracing and printing a `Stream` of this many layers."""
    modflow.layer_graph(Stream(2), (1, 32), run="shapes").to_text()
    model = Stream(depth)

    def call():
        return modflow.layer_graph(model, (1, 32)).to_text()

    return peak_megabytes(call), seconds(call, 1 if depth > 10_000 else 5)


def depth():
    """Show how time and memory grow with the number of layers."""
    earlier = None
    for layers in (1000, 10_000, 100_000):
        memory, took = alone(measure_depth, layers)
        growth = (
            f"; {took / earlier[1]:.1f}x time, {memory / earlier[0]:.1f}x memory" if earlier else ""
        )
        print(f"{layers:,} layers: {took:.2f} s, {memory:.0f} MB{growth}")
        earlier = memory, took


class Loop(nn.Module):
    """A recurrent loop whose states are all stacked, so that two nodes read every step."""

    def __init__(self, steps):
        super().__init__()
        self.cell, self.head, self.steps = nn.Linear(8, 8), nn.Linear(8, 8), steps

    def forward(self, x):
        states = [x := self.cell(x) for _ in range(self.steps)]
        return self.head(torch.stack(states)), torch.stack(states)


def measure_loop(steps):
    """Return the number of edges in a `Loop`'s unreduced view, and the time to build that view."""
    graph = modflow.layer_graph(Loop(steps), (1, 8))
    return graph.view(reduce=False).number_of_edges(), seconds(lambda: graph.view(reduce=False), 5)


def loop():
    for steps in (1000, 10_000):
        edges, took = alone(measure_loop, steps)
        print(f"unreduced view of a stacked loop, {steps:,} steps, {edges:,} edges: {took:.3f} s")


def measure_endless(name):
    """Return the memory and time that it takes to refuse a `forward` that never ends."""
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
    """Return the memory and time of tracing ResNet-50 at this batch size."""
    model, _ = build("resnet50")

    def call():
        return modflow.layer_graph(model, (size, *IMAGE[1:]))

    return peak_megabytes(call), seconds(call, 21)


def batch():
    for size in (1, 256):
        memory, took = alone(measure_batch, size)
        print(f"ResNet-50 at batch {size}: {took * 1000:.1f} ms, {memory:.1f} MB")


def imports():
    """Time `import modflow` and `modflow --help`, and report whether either imports torch."""
    for arguments in (["-c", "import modflow"], ["-m", "modflow", "--help"]):
        command = [sys.executable, "-X", "importtime", *arguments]
        imported = subprocess.run(command, capture_output=True, text=True).stderr.split()
        took = seconds(lambda c=command: subprocess.run(c, capture_output=True), 5)
        print(f"python {' '.join(arguments)}: {took:.2f} s, imports torch: {'torch' in imported}")


def process_costs(*arguments):
    """Run Python with these arguments. Return its wall seconds, CPU seconds and peak megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)  # Unlike `wait`, this reports the child's usage.
    took = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return took, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_command(model):
    """Return the median costs of `modflow show`, and those of importing the model's library."""
    library = model.partition(":")[0]
    # A timm model declares its input, but a torchvision model would be traced without shapes.
    given = ["-i", ",".join(map(str, IMAGE))] if library == "torchvision" else []
    commands = ["-m", "modflow", "show", model, *given], ["-c", f"import {library}"]
    compileall.compile_dir(modflow.__path__[0], quiet=1)  # Installing a package does this too.
    turns = [[process_costs(*each) for each in commands] for _ in range(5)]
    return [
        list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*turns, strict=True)
    ]


def command():
    """Compare the whole command with the import of the library that it cannot do without."""
    print("Each cell has `modflow show`, the bare import, and their ratio.\n")
    print("| model | time, s | CPU time, s | peak memory, MB |\n|---|---:|---:|---:|")
    for model in LIBRARY_MODELS:
        # A child's peak memory starts at its parent's, so the parent must be a fresh process.
        costs = zip(*alone(measure_command, model), (2, 2, 0), strict=True)
        cells = (f"{own:,.{n}f} / {bare:,.{n}f} = {own / bare:.2f}" for own, bare, n in costs)
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


SECTIONS = {
    section.__name__: section
    for section in (peers, start, llama, depth, loop, endless, batch, imports, command)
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

"""Running a function in a Python of its own.

Some peers replace torch's functions for good, freed memory would hide later peaks, and torchlens
refuses to run in a child of `multiprocessing`.
"""

import importlib
import json
import subprocess
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def alone(function, *args):
    """Call a function of this package on JSON values. What it prints is shown if it crashes."""
    module = f"{__package__}.{Path(function.__code__.co_filename).stem}"
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        command = [
            sys.executable,
            "-m",
            __name__,
            module,
            function.__name__,
            json.dumps(args),
            result,
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(
                f"{function.__name__}{args} ended with {done.returncode}:\n{done.stderr}"
            )
        return json.loads(result.read_text())


def over_zoo(check, names, jobs, batch=20):
    """Each name with what `check(name)` returns, or with the text of its exception."""
    path = Path(check.__code__.co_filename).stem, check.__name__
    batches = [names[at : at + batch] for at in range(0, len(names), batch)]
    with ThreadPoolExecutor(jobs) as pool:
        for results in pool.map(partial(alone, _check_each, *path), batches):
            yield from results


def _check_each(module, function, names):
    import torch

    torch.set_num_threads(1)
    check, results = getattr(importlib.import_module(f"{__package__}.{module}"), function), []
    for name in names:
        try:
            results.append((name, check(name)))
        except Exception:
            results.append((name, traceback.format_exc(limit=-2)))
    return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    module, name, args, result = sys.argv[1:]
    function = getattr(importlib.import_module(module), name)
    Path(result).write_text(json.dumps(function(*json.loads(args))))

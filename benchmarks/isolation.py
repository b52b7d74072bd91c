"""Running a function in a Python of its own.

Some peers replace torch's functions for good, freed memory would hide later peaks, and torchlens
refuses to run in a child of `multiprocessing`.
"""

import importlib
import json
import subprocess
import sys
import tempfile
import warnings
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


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    module, name, args, result = sys.argv[1:]
    function = getattr(importlib.import_module(module), name)
    Path(result).write_text(json.dumps(function(*json.loads(args))))

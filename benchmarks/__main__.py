import argparse
import os
import platform
import sys
import tempfile
import warnings
from importlib import import_module, metadata
from pathlib import Path

from fastbunch import DataWarning
from fastbunch.cli import PIPELINES

NAMES = (*PIPELINES, "tasks", "photos", "detectors", "classifiers", "large", "corpus", "streaming", "ranks")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Compare fastbunch with its peers.")
    parser.add_argument("name", nargs="?", choices=NAMES, help="one benchmark; all if left out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="of each speed comparison")
    parser.add_argument("--only", choices=["speed", "learning"])
    arguments = parser.parse_args()
    if not os.environ.get("FASTBUNCH_TEST_DATA"):
        parser.error("set FASTBUNCH_TEST_DATA to the folder of reference data; see docs/performance.md")

    warnings.filterwarnings("ignore", ".*torch.jit.script")
    warnings.simplefilter("ignore", DataWarning)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "fastai", "numba"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, {arguments.device}")
    print(f"Python {platform.python_version()}, {versions}")
    met = []
    for name in [arguments.name] if arguments.name else NAMES:
        module = import_module(f"benchmarks.{name}")
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["FASTBUNCH_CACHE"] = str(Path(scratch, "cache"))
            data = module.prepare(Path(os.environ["FASTBUNCH_TEST_DATA"]), Path(scratch))
            if arguments.only != "learning":
                met += module.speed(data, arguments.device, arguments.rounds)
            if arguments.only != "speed":
                met += module.learning(data, arguments.device)
    print(f"\n{sum(met)} of {len(met)} targets met")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

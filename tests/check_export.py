"""Fails unless lib/ is exactly what the notebooks export. Works on a copy, so stale modules show too."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def modules(root):
    return {path.relative_to(root): path.read_bytes() for path in (root / "lib").rglob("*.py")}


def differences(root):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        shutil.copytree(root / "nbs", copy / "nbs")
        shutil.copy(root / "pyproject.toml", copy)
        (copy / "lib" / "fastbunch").mkdir(parents=True)
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=copy, check=True)
        exported, present = modules(copy), modules(root)
    return sorted(str(path) for path in exported | present if exported.get(path) != present.get(path))


if __name__ == "__main__":
    if stale := differences(ROOT):
        sys.exit("Out of step with the notebooks (run `make export`, and delete leftovers):\n" + "\n".join(stale))
    print("lib/ is in step with the notebooks")

"""The pipeline that the tutorial `seventh.ipynb` defines, as a module."""

import json
from itertools import takewhile

from helpers import ROOT

_CELLS = json.loads((ROOT / "nbs" / "tutorials" / "seventh.ipynb").read_text(encoding="utf-8"))["cells"]
_DEFINITIONS = takewhile(lambda cell: not cell["source"][0].startswith("## Using it"), _CELLS)
CODE = "\n".join("".join(cell["source"]) for cell in _DEFINITIONS if cell["cell_type"] == "code")
exec(CODE)

"""What every new process would have to load, apart from fastbunch. Run as a script, it forks for each line of input."""

import gc
import json
import os
import runpy
import sys
import traceback

import cv2  # noqa: F401
import fastai.callback.all  # noqa: F401
import numba
import transformers.models.bert.modeling_bert  # noqa: F401
import transformers.models.roberta.modeling_roberta  # noqa: F401

numba.njit(lambda: 0)()  # numba loads most of itself at the first call
gc.freeze()

if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            try:
                script, environment = json.loads(line)
                os.chdir(os.path.dirname(script))
                os.environ.update(environment)
                sys.stdout = sys.stderr = open(f"{script}.out", "w", buffering=1, encoding="utf-8")
                runpy.run_path(script, run_name="__main__")
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.wait()[1], flush=True)

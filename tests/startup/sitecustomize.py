"""Every Python process of `make test` starts here. Importing torch makes a million objects, which the garbage collector
would otherwise go through again and again."""

import gc

gc.set_threshold(100_000, 50, 100)

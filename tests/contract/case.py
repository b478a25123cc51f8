"""What the contract suite needs to know about a pipeline.

A pipeline joins the suite with a `Case` subclass called `CASE` in `tests/<pipeline>/case.py`.
"""

from functools import partial

from fastai.data.block import DataBlock
from fastai.data.transforms import EndSplitter
from fastai.learner import Learner


class Case:
    name = ""
    n_items = 24
    read = list_type = block_type = bunch_type = None
    block_options = {}  # Small sizes, with augmentation left on
    has_commands = True
    has_accents = True  # Whether a text file of `formats` has one
    files_are_items = True  # False if annotations name the files, so that they cannot be renamed
    can_be_a_target = True  # False if it refuses that role, and says why
    train_flags = []  # For a quick `fastbunch train`
    drawn_by_rank = {}  # Block options that turn off any augmentation which each rank draws for itself
    rank_tolerance = 1e-3  # How far two ranks' figures may be from one process's, after training

    def long_run_callbacks(self):
        """The pipeline's callbacks that a resumed run must reproduce."""
        return []

    def write(self, folder, n_items):
        """Writes `n_items` distinct items of unequal sizes, a few files at least, into `folder`."""
        raise NotImplementedError

    def write_files(self, folder, n_items):
        """As `write`, but every file lies in `folder` itself and can be read alone."""
        self.write(folder, n_items)

    def write_bad(self, folder):
        """Adds one unusable file to `folder`, and returns its path."""
        raise NotImplementedError

    def formats(self, folder):
        """Writes a small clean sample of each format, each in a folder of its own, and returns what to read.

        Text files should have an accent, so that their encoding matters.
        """
        raise NotImplementedError

    def learner(self, dls, **options):
        """The pipeline's learner with a tiny model."""
        raise NotImplementedError

    def stock_learner(self, dls):
        """fastai's own learner, with the pipeline's model and loss."""
        own = self.learner(dls)
        return Learner(dls, own.model, loss_func=own.loss_func, lr=own.lr)

    @staticmethod
    def change(item):
        """Another item, which gives other batches. Must be deterministic."""
        raise NotImplementedError

    def expected_targets(self, dls, items):
        """What validation on `items` must score, in order, as one flat tensor. Worked out without the loader."""
        raise NotImplementedError

    def scored_targets(self, targets):
        """The same, from the targets that `get_preds` returns."""
        return targets[targets != -100]

    def use(self, learn):
        """Calls the pipeline's verb, and returns something that `repr` shows in full and the same every time."""
        raise NotImplementedError

    def predict_inputs(self, folder):
        """Arguments for `fastbunch predict MODEL`."""
        raise NotImplementedError

    def own(self):
        """What `load_pretrained` must be given. A pipeline outside the library is all the user's own."""
        return [] if self.has_commands else [self.block_type(**self.block_options)]

    def fitted(self, dls):
        """Whatever the block works out from the data, as plain values; None if it works out nothing."""

    def datablock(self, *other_blocks, **options):
        read = partial(type(self).read, n_workers=0)  # Forking is slow here; the tests of reading use workers
        options = {"get_items": read, "splitter": EndSplitter(0.25), **options}
        return DataBlock(blocks=(self.block_type(**self.block_options), *other_blocks), **options)

    def loaders(self, source, *, declared=None, **options):
        return self.datablock(**declared or {}).dataloaders(source, **{"bs": 4, "device": "cpu", **options})

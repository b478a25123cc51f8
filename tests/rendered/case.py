import warnings

import torch

from fastbunch import DataWarning
from fastbunch.rendered import Augment, Masking, Patches, RenderedTextBlock, RenderedTextDataBunch, rendered_learner
from rendered.making import tiny
from text import case as text


class RenderedCase(text.TextCase):
    name = "rendered"
    block_type, bunch_type = RenderedTextBlock, RenderedTextDataBunch
    block_options = {
        "width": 320,
        "vocab_size": 280,
        "patches": Patches(trim=True, end_marker=True),
        "masking": Masking(patches=0.25, text=0.1),
        "augment": Augment(sizes=[10]),
    }
    train_flags = ["--width", "256", "--vocab-size", "280"]

    def __init__(self):
        # Beside another block, this width cuts the suite's documents. test_transforms.py checks that warning.
        warnings.filterwarnings("ignore", "(?s).*(documents are cut|cut after)", DataWarning)

    def learner(self, dls, **options):
        torch.manual_seed(0)
        return rendered_learner(dls, tiny(dls), **{"lr": 1e-2, **options})

    def expected_targets(self, dls, items):
        return torch.tensor(
            [each for item in items for each in dls.tokenizer.encode(item.text, add_special_tokens=False)]
        )

    def use(self, learn):
        result = learn.reconstruct("the cat sat on a mat.")
        return result.text, int(result.given.pixels.sum()), int(result.predicted.pixels.sum())

    def predict_inputs(self, folder):
        return ["the cat sat"]


CASE = RenderedCase

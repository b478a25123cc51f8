"""`TokensBlock` alone."""

import torch

from fastbunch.text import TokensBlock, TokensDataBunch, text_learner
from fastbunch.text.tasks.networks import small_network
from text.case import TextCase


class CausalCase(TextCase):
    name = "causal"
    block_type, bunch_type = TokensBlock, TokensDataBunch
    block_options = {"block_size": 24, "vocab_size": 280}
    has_commands = False  # tests/text/test_tasks.py runs them

    def learner(self, dls, **options):
        torch.manual_seed(0)
        return text_learner(dls, small_network(dls.train, width=16, depth=1), **options)

    def expected_targets(self, dls, items):
        return torch.tensor([each for item in items for each in dls.tokenizer.encode(item.text)[1:]])

    def use(self, learn):
        return learn.generate("the cat", max_new_tokens=3)


CASE = CausalCase

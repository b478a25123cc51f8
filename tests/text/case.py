import numpy as np
import torch

from contract.case import Case
from fastbunch.text import MaskedTextBlock, MaskedTextDataBunch, TextItem, TextItemList, mlm_learner, read_text
from fastbunch.text.learner import SelectedOnlyCallback
from text.making import document, tiny


def splitmix(key, position):
    bits = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


class TextCase(Case):
    name = "text"
    read, list_type = staticmethod(read_text), TextItemList
    block_type, bunch_type = MaskedTextBlock, MaskedTextDataBunch
    block_options = {"block_size": 24, "vocab_size": 280, "masking_prob": 0.3}
    waits_for_the_device = [SelectedOnlyCallback]
    train_flags = ["--block-size", "32", "--width", "16", "--depth", "1", "--vocab-size", "280"]

    def write(self, folder, n_items):
        for first in range(0, n_items, 3):
            paragraphs = map(document, range(first, min(first + 3, n_items)))
            (folder / f"part{first:03}.txt").write_text("\n\n".join(paragraphs))

    def write_bad(self, folder):
        (folder / "picture.txt").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
        return folder / "picture.txt"

    def learner(self, dls, **options):
        torch.manual_seed(0)
        return mlm_learner(dls, tiny(), **options)

    @staticmethod
    def change(item):
        return TextItem(" ".join(item.text.split()[:0:-1]), source=item.source)

    def expected_targets(self, dls, items):
        salt, targets = int(np.random.SeedSequence(dls.seed).generate_state(1, np.uint64)[0]), []
        for item in items:
            key = int(read_text([item]).column("keys")[0][0]) ^ salt
            ids = dls.tokenizer.encode(item.text, add_special_tokens=False)
            targets += [each for place, each in enumerate(ids) if splitmix(key, place) < 0.3 * 2**64]
        return torch.tensor(targets)

    def use(self, learn):
        return learn.fill("the <mask> sat on a <mask>.")

    def predict_inputs(self, folder):
        return ["the <mask> sat"]

    def fitted(self, dls):
        return dls.tokenizer.get_vocab()


CASE = TextCase

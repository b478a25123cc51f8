import numpy as np
import torch

from contract.case import Case
from fastbunch.text import MaskedTextBlock, MaskedTextDataBunch, TextItem, TextItemList, mlm_learner, read_text
from fastbunch.text.learner import SelectedOnlyCallback
from helpers import npy, one_to_a_folder
from text.making import document, tiny


def draw(key, position):
    """The 32 bits that decide whether a token is selected."""
    bits = (key + position * 0x9E3779B1) % 2**32
    bits = ((bits ^ bits >> 16) * 0x21F0AAAD + (key >> 32)) % 2**32
    bits = (bits ^ bits >> 15) * 0x735A2D97 % 2**32
    return bits ^ bits >> 15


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

    def formats(self, folder):
        files = {
            "plain.txt": "Un café,\nplease.\n\nAnd tea.\n",
            "lines.jsonl": '{"id": 1, "text": "Un café"}\n{"id": 2, "text": "And tea."}\n',
            "table.csv": 'id,text\n1,"Un café, please"\n2,And tea.\n',
            "rows.npy": npy([[0, 5, 2], [0, 7, 2]]),
        }
        return one_to_a_folder(folder, files)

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
            targets += [each for place, each in enumerate(ids) if draw(key, place) < 0.3 * 2**32]
        return torch.tensor(targets)

    def use(self, learn):
        return learn.fill("the <mask> sat on a <mask>.")

    def predict_inputs(self, folder):
        return ["the <mask> sat"]

    def fitted(self, dls):
        return dls.tokenizer.get_vocab()


CASE = TextCase

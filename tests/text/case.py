import torch
from fastai.data.block import DataBlock

from contract.case import Case
from fastbunch.text import (
    MaskedTextBlock,
    MaskedTextDataBunch,
    TextItem,
    TextItemList,
    mlm_learner,
    read_text,
)
from helpers import npy, one_to_a_folder
from text.making import document, tiny


class TextCase(Case):
    name = "text"
    read, list_type = staticmethod(read_text), TextItemList
    block_type, bunch_type = MaskedTextBlock, MaskedTextDataBunch
    block_options = {"block_size": 24, "vocab_size": 280, "masking_prob": 0.3}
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
        """Each document's own tokens, where it is masked when it is alone. test_loader pins those places."""
        block, targets = MaskedTextBlock(tokenizer=dls.tokenizer, masking_prob=0.3, block_size=999), []
        for item in items:
            alone = DataBlock(block, splitter=lambda _: ([0], [1])).dataloaders(
                [TextItem("other"), item], seed=dls.seed, device="cpu"
            )
            ids = torch.tensor(dls.tokenizer.encode(item.text))
            targets.append(ids[alone.valid.one_batch()[-1][0, : len(ids)] != -100])
        return torch.cat(targets)

    def use(self, learn):
        return learn.fill("the <mask> sat on a <mask>.")

    def predict_inputs(self, folder):
        return ["the <mask> sat"]

    def fitted(self, dls):
        return dls.tokenizer.get_vocab()


CASE = TextCase

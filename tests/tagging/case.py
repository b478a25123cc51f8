"""`read_conll`, and `TokensBlock` before a `TagsBlock`."""

import json

import torch

from causal.case import CausalCase
from fastbunch.language.sentences import SplitTextList
from fastbunch.text import SplitText, TagsBlock, TokensDataBunch, read_conll
from helpers import one_to_a_folder
from text.making import document


class TaggedDataBunch(TokensDataBunch):
    reader = read_conll

    @classmethod
    def from_source(cls, source, **options):
        return super().from_source(source, target=TagsBlock, **options)


def tag_of(word):
    return "B-THING" if len(word) > 3 else "O"


class TaggingCase(CausalCase):
    name = "tagging"
    read, list_type, bunch_type = staticmethod(read_conll), SplitTextList, TaggedDataBunch

    def datablock(self, *other_blocks, **options):
        return super().datablock(*other_blocks or [TagsBlock], **options)

    def write(self, folder, n_items):
        for seed in range(n_items):
            lines = [f"{word} {tag_of(word)}\n" for word in document(seed).split()]
            (folder / f"part{seed:03}.conll").write_text("".join(lines))

    def formats(self, folder):
        rows = [{"tokens": ["Un", "café"], "tags": ["O", "B-X"]}, {"tokens": ["Tea"], "tags": ["B-X"]}]
        files = {
            "columns.conll": "-DOCSTART- -X- -X- O\n\nUn DT B-NP O\ncafé NN I-NP B-X\n\nTea NN B-NP B-X\n",
            "treebank.conllu": "# text = café\n1\tcafé\tcafé\tNOUN\t_\t_\t0\troot\t_\t_\n",
            "lines.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
        }
        return one_to_a_folder(folder, files)

    @staticmethod
    def change(item):
        return SplitText(item.words[:0:-1], item.tags[:0:-1], source=item.source)

    def expected_targets(self, dls, items):
        return torch.tensor([dls.vocab.index(tag_of(word)) for item in items for word in item.words])

    def use(self, learn):
        return learn.predict("the unhappy cat")[0]

    def fitted(self, dls):
        return dls.tokenizer.get_vocab(), dls.vocab


CASE = TaggingCase

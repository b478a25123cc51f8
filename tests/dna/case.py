import numpy as np
import torch
from torch import nn

from contract.case import Case
from dna.tutorial import Strand, StrandBlock, StrandDataBunch, StrandList, read_dna
from fastbunch import BunchLearner, TokenLoss
from helpers import one_to_a_folder


class DnaCase(Case):
    name = "dna"
    read, list_type = staticmethod(read_dna), StrandList
    block_type, bunch_type = StrandBlock, StrandDataBunch
    has_commands = has_accents = False

    def write(self, folder, n_items):
        for seed in range(n_items):
            bases = np.random.default_rng(seed).choice(list("ACGT"), 20 + seed % 7, p=[0.7, 0.1, 0.1, 0.1])
            (folder / f"strand{seed:03}.fasta").write_text(f">{seed}\n{''.join(bases)}\n")

    def write_bad(self, folder):
        (folder / "page.fasta").write_text("<html>404</html>")
        return folder / "page.fasta"

    def formats(self, folder):
        return one_to_a_folder(folder, {"two.fasta": ">café\nGATT\nACA\n>two\nCAT\n"})

    def learner(self, dls, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 8), nn.Dropout(0.1), nn.Linear(8, 4))
        return BunchLearner(dls, model, **{"loss_func": TokenLoss(), "lr": 0.02, **options})

    @staticmethod
    def change(item):
        return Strand(item.bases[:3:-1], item.source)

    def expected_targets(self, dls, items):
        return torch.tensor(["ACGT".index(base) for item in items for base in item.bases[1:]])

    def use(self, learn):
        return learn.predict(Strand("GATTACA"))[0]


CASE = DnaCase

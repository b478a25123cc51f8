import warnings

import torch

from contract.case import Case
from fastbunch.music import MusicBlock, MusicDataBunch, MusicItemList, MusicTransformer, music_learner, read_music
from helpers import npy, one_to_a_folder
from music.making import SCORES, midi, tune


class MusicCase(Case):
    name = "music"
    read, list_type, block_type, bunch_type = staticmethod(read_music), MusicItemList, MusicBlock, MusicDataBunch
    block_options = {"bptt": 32}
    train_flags = ["--bptt", "64", "--width", "32", "--depth", "1"]

    def __init__(self):
        warnings.filterwarnings("ignore", "bptt=32 cuts")  # As it does beside another block

    def write(self, folder, n_items):
        for seed in range(n_items):
            (folder / f"tune{seed:03}.mid").write_bytes(midi(tune(seed)))

    def write_bad(self, folder):
        (folder / "page.mid").write_text("<html>404</html>")
        return folder / "page.mid"

    def formats(self, folder):
        files = {f"score.{suffix}": text for suffix, text in SCORES.items()}
        return one_to_a_folder(
            folder, files | {"tune.mid": midi(tune(0)), "rows.npy": npy([[60, 4], [-1, 4], [62, 2]])}
        )

    def learner(self, dls, **options):
        torch.manual_seed(0)
        return music_learner(dls, MusicTransformer(dls.vocab, width=32, depth=1, context=48, memory=True), **options)

    @staticmethod
    def change(item):
        return item.transpose(1).trim_to_beat(5)

    def expected_targets(self, dls, items):
        return torch.cat([item.to_tensor()[1:] for item in items])

    def use(self, learn):
        return learn.generate(n_tokens=24, seed=0).to_text()

    def predict_inputs(self, folder):
        return [str(folder / "tune000.mid")]


CASE = MusicCase

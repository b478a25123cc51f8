import numpy as np
import torch

from contract.case import Case
from fastbunch.strokes import (
    StrokeBlock,
    StrokeDataBunch,
    StrokeItem,
    StrokeItemList,
    StrokeLSTM,
    read_strokes,
    stroke_learner,
)
from strokes.making import write_json


class StrokeCase(Case):
    name = "strokes"
    read, list_type, block_type, bunch_type = staticmethod(read_strokes), StrokeItemList, StrokeBlock, StrokeDataBunch
    block_options = {"slant": 0.2, "scale": 0.1, "jitter": 0.03}
    takes_labels = True

    def write(self, folder, n_items):
        for seed in range(n_items):
            rng = np.random.default_rng(seed)
            strokes = [rng.normal(0, 5, (2, 3)).cumsum(1).tolist() for _ in range(1 + seed % 2)]
            write_json(folder / f"ink{seed:03}.json", {"word": ["a", "b", "ab"][seed % 3], "drawing": strokes})

    def write_bad(self, folder):
        (folder / "page.json").write_text("<html>404</html>")
        return folder / "page.json"

    def learner(self, dls, **options):
        torch.manual_seed(0)
        return stroke_learner(dls, StrokeLSTM(dls.vocab, width=8, n_gaussians=2, pace=dls.pace), **options)

    @staticmethod
    def change(item):
        return StrokeItem(item.offsets[:7] * [-1, 1, 1], item.text, source=item.source)

    def expected_targets(self, dls, items):
        return torch.cat([torch.tensor(item.offsets) / torch.tensor([dls.std, dls.std, 1]) for item in items]).ravel()

    def scored_targets(self, targets):
        y, mask = targets
        return y[mask == 1].ravel()

    def use(self, learn):
        return learn.write("ab", seed=0).offsets.tolist()

    def predict_inputs(self, folder):
        return ["ab", "--prime", str(folder / "ink000.json")]

    def fitted(self, dls):
        return dls.vocab, dls.std, dls.pace


CASE = StrokeCase

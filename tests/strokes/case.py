import json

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
from helpers import one_to_a_folder
from strokes.making import canvas, drawing, inkml, write_iam, write_json, write_lines


class StrokeCase(Case):
    name = "strokes"
    read, list_type, block_type, bunch_type = staticmethod(read_strokes), StrokeItemList, StrokeBlock, StrokeDataBunch
    block_options = {"slant": 0.2, "scale": 0.1, "jitter": 0.03}
    drawn_by_rank = dict.fromkeys(block_options, 0)

    def write(self, folder, n_items):
        for seed in range(n_items):
            rng = np.random.default_rng(seed)
            strokes = [rng.normal(0, 5, (2, 3)).cumsum(1).tolist() for _ in range(1 + seed % 2)]
            write_json(folder / f"ink{seed:03}.json", {"word": ["a", "b", "ab"][seed % 3], "drawing": strokes})

    def write_bad(self, folder):
        (folder / "page.json").write_text("<html>404</html>")
        return folder / "page.json"

    def formats(self, folder):
        def spelt(data):
            return json.dumps(data, ensure_ascii=False)

        files = {
            "line.json": spelt(canvas("be", text="bé")),
            "drawings.ndjson": f"{spelt(drawing('e', word='é'))}\n{spelt(drawing('l'))}\n",
            "ink.inkml": inkml(["0 0, 5 9, 9 2", "3 3, '1 '2"], '\n<annotation type="truth">é</annotation>\n', "XY"),
        }
        write_iam(folder / "iam", "a01-000u", ["bell"])
        return [*one_to_a_folder(folder, files), folder / "iam", write_lines(folder / "lines", ["bell", "be"])]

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

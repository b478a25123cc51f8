import json
from dataclasses import replace

import torch

from contract.case import Case
from fastbunch.qa import QABlock, QADataBunch, QAItemList, QAModel, qa_learner, read_qa
from helpers import one_to_a_folder
from qa.making import coqa, own_rows, squad, squad_rows, write_json


class QACase(Case):
    name = "qa"
    read, list_type, block_type, bunch_type = staticmethod(read_qa), QAItemList, QABlock, QADataBunch
    block_options = {"max_length": 64, "stride": 16, "vocab_size": 290}
    can_be_a_target = False
    train_flags = ["--max-length", "48", "--stride", "16", "--width", "16", "--depth", "1"]

    def write(self, folder, n_items):
        if n_items < 6:  # A file for each
            for seed in range(n_items):
                write_json(folder / f"part{seed:03}.json", squad_rows([10 * n_items + seed])[:1])
            return
        for first in range(0, n_items // 2, 3):
            write_json(folder / f"part{first:03}.json", squad(range(first, first + 3)))

    def write_bad(self, folder):
        (folder / "page.json").write_text("<html>404</html>")
        return folder / "page.json"

    def formats(self, folder):
        def spelt(data, **options):
            return json.dumps(data, **options).replace("the mill", "thé mill") + "\n"

        files = {
            "squad.json": spelt(squad([1]), indent=1),
            "coqa.json": spelt(coqa()),
            "rows.jsonl": "".join(map(spelt, squad_rows([2]))),
            "table.csv": 'question,context,answer_text,answer_start\nWhere?,"In the café, often.",the café,3\n',
        }
        return one_to_a_folder(folder, files)

    def learner(self, dls, **options):
        torch.manual_seed(0)
        return qa_learner(
            dls, QAModel.untrained(len(dls.tokenizer), max_length=64, width=16, depth=1, kinds=True), **options
        )

    @staticmethod
    def change(item):
        answers = item.answers and [replace(each, start=each.start + 5, end=each.end + 5) for each in item.answers]
        return replace(item, passage="Yes. " + item.passage, answers=answers)

    def expected_targets(self, dls, items):
        return torch.tensor([row[2:] for item in items for row in own_rows(dls.tokenizer, item, 64, 16)]).flatten()

    def scored_targets(self, targets):
        return torch.stack(targets, 1).flatten()

    def use(self, learn):
        return learn.answer("How old is the mill?", "The mill dates from 1784. " * 9, n_best=3)

    def predict_inputs(self, folder):
        return [str(folder / "part000.json")]

    def fitted(self, dls):
        return dls.tokenizer.get_vocab()


CASE = QACase

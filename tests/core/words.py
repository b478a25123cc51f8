"""The smallest reader that there can be, for testing the core without a pipeline."""

import os
import signal
import time
from pathlib import Path

from fastbunch.core.data.items import ItemList
from fastbunch.core.data.reading import read_items


class WordList(ItemList):
    kind = "words"

    def to_item(self, record):
        return record["word"]


def parse_word(source, report):
    word = source.data or source.read().decode()
    if log := os.environ.get("WORDS_LOG"):
        with open(log, "a") as file:
            file.write(f"{word} {os.getpid()}\n")
    if word in ("crash", "killed"):
        os.kill(os.getpid(), signal.SIGSEGV if word == "crash" else signal.SIGKILL)
    if word == "wait":
        time.sleep(float(os.environ.get("WORDS_WAIT", 0)))
    yield {"source": source.name, "word": word}


def read_words(source, key=1, **options):
    return read_items(WordList, source, parse_word, suffixes=[".txt"], key=key, **options)


def write_words(folder, words):
    Path(folder).mkdir(exist_ok=True)
    for number, word in enumerate(words):
        Path(folder, f"{number:03}.txt").write_text(word)
    return folder

from functools import cache

import pytest

from fastbunch.language.tokenizers import load_tokenizer
from text.making import tokenizer_of


@pytest.fixture(params=["bpe", "wordpiece", "unigram"])
def any_tokenizer(request):
    return tokenizer_of(request.param)


@pytest.fixture
def bpe():
    return tokenizer_of("bpe")


@pytest.fixture(scope="session")
def published(reference_data):
    """Loads a tokenizer from the hub. Like the reference data, that is not available everywhere."""
    return cache(load_tokenizer)

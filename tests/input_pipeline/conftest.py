import pytest

from input_pipeline.readers.text_files import find_text_files
from input_pipeline.tokenizer.vocabulary import train_tokenizer
from tests.input_pipeline.texts import SAMPLE


@pytest.fixture(scope="session")
def sample_tokenizer():
    return train_tokenizer([(find_text_files([str(SAMPLE)]), 1.0)], 2000)

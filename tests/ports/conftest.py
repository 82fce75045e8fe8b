import pytest

from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax.config.files import SHIPPED
from tests import commands


@pytest.fixture(scope="session")
def load():
    import transformers

    return lambda kind, folder, **options: getattr(transformers, kind).from_pretrained(
        folder, trust_remote_code=True, **options
    )


@pytest.fixture(scope="session")
def trained_tokenizer(tmp_path_factory):
    out = tmp_path_factory.mktemp("data") / "prepared"
    commands.succeeds("prepare", f"--input={SHIPPED / 'sample.txt'}", f"--out={out}", "--vocab_size=1500")
    return Tokenizer.load(out)

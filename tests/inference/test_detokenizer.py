import random

import pytest

import pangu_jax
from pangu_jax.inference.detokenizer import Detokenizer
from tests.inference.models import scripted_model, small_tokenizer

SCRIPT = "a𠮷 😀的。\nend"


@pytest.fixture(scope="module")
def model():
    return pangu_jax.load(scripted_model(SCRIPT))


def test_characters_of_several_tokens_are_streamed_whole(model):
    pieces, whole = list(model.stream("a", temperature=0)), model.generate("a", temperature=0)
    assert "".join(pieces) == whole.text == SCRIPT and "𠮷" in pieces and "😀" in pieces
    assert (whole.ids, whole.finish_reason) == (small_tokenizer().encode(SCRIPT), "stop")


def test_half_a_character_at_the_limit_is_dropped(model):
    assert model.generate("a", temperature=0, max_tokens=3).text == "a"


def test_a_stop_string_ends_the_answer_and_is_left_out(model):
    completion = model.generate("a", temperature=0, stop=["😀的", "𠮷x"])
    assert (completion.text, completion.finish_reason) == ("a𠮷 ", "stop")


def test_a_stream_that_is_abandoned_frees_its_place(model):
    pieces = model.stream("a", temperature=0)
    next(pieces)
    assert model.engines[0].load == 1
    pieces.close()
    assert model.engines[0].step() == [] and model.engines[0].load == 0


@pytest.mark.parametrize("seed", range(40))
def test_any_text_arrives_up_to_the_stop_string_that_is_complete_first(seed):
    draw, tokenizer = random.Random(seed), small_tokenizer()
    prompt, text, *stops = ("".join(draw.choices("ab 的了𠮷😀\n鑫▁", k=length)) for length in (3, 60, 2, 3))
    stream, ids = Detokenizer(tokenizer, tokenizer.encode(prompt), stops), tokenizer.encode(text)
    for count, token in enumerate(ids, 1):
        stream.add(token)
        so_far = tokenizer.decode(ids[:count])
        assert stream.stopped == any(stop in so_far for stop in stops)
        if stream.stopped:
            text = text[: min(so_far.find(stop) for stop in stops if stop in so_far)]
            break
    stream.finish()
    assert stream.text == text


def test_bytes_that_are_no_text_come_out_as_the_tokenizer_decodes_them():
    tokenizer, draw = small_tokenizer(), random.Random(0)
    high_bytes = [token for token in range(tokenizer.vocab_size) if tokenizer.decode([token]) == "\ufffd"]
    for _ in range(50):
        ids = draw.choices(high_bytes, k=40) + tokenizer.encode("。")
        stream = Detokenizer(tokenizer, tokenizer.encode("好"))
        for token in ids:
            stream.add(token)
        assert stream.text == tokenizer.decode(ids)

"""A model that reads nothing must not look good."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from input_pipeline.io.errors import UserError
from pangu_jax import cli
from pangu_jax.evaluation.catalog import TASKS
from pangu_jax.evaluation.comparison import compare, format_comparison
from pangu_jax.evaluation.item import Item, Outcome
from tests.evaluation.guessing import Guesser, run_task
from tests.evaluation.made_up import ALPHABET, write, write_tasks
from tests.inference import models


class Biased(Guesser):
    """Finds the texts that hold `favourite` likeliest, and ties on all others."""

    def __init__(self, tokenizer, favourite):
        super().__init__(tokenizer)
        self._favourite = favourite

    def score_continuations(self, pairs):
        return [np.full(len(ids), -2.0 + (self._favourite in self.tokenizer.decode(ids))) for _, ids in pairs]


def write_afqmc(data, labels):
    rng = random.Random(0)
    sentences = ({f"sentence{n}": "".join(rng.sample(ALPHABET, 5)) for n in (1, 2)} for _ in labels)
    write(
        data / "afqmc/dev.jsonl", [x | {"label": label} for x, label in zip(sentences, labels, strict=True)]
    )


@pytest.fixture
def evaluated(made_up, tmp_path, capsys, monkeypatch):
    """The output of `eval` on AFQMC, 70% of which is 不同, by models that always say one thing."""
    write_afqmc(tmp_path, "0" * 70 + "1" * 30)
    folder = models.saved(models.random_model(), tmp_path / "model")

    def run(says, *flags, baseline_says=None):
        def load_model(args, model=None, **_):
            return Biased(made_up.tokenizer, baseline_says if model else says)

        monkeypatch.setattr("pangu_jax.cli.eval.load_model", load_model)
        monkeypatch.setattr("pangu_jax.evaluation.output._fingerprint", lambda model: model._favourite)
        flags += (f"--baseline={folder}",) if baseline_says else ()
        cli.main(["eval", f"--model={folder}", f"--data={tmp_path}", f"--out={tmp_path / 'out'}", *flags])
        return capsys.readouterr().out

    return run


def rows_of(output):
    return [line.split() for line in output.splitlines() if line.startswith("afqmc")]


def test_the_majority_score_is_shown_unasked_and_one_answer_to_all_is_marked(evaluated, tmp_path):
    for _ in range(2):  # the second time from the stored answers
        output = evaluated("相同")
        assert rows_of(output)[0][2:6] == ["30.00!", "4.61", "50.00", "70.00"]
        assert "majority" in output and '100% of the answers are "相同"' in " ".join(output.split())
    stored = json.loads((tmp_path / "out/evaluation.json").read_text())["tasks"]["afqmc"]
    assert stored["majority"] == {"accuracy": 70} and stored["near_constant"]


def test_a_gain_that_only_reaches_the_majority_answer_is_not_starred(evaluated, tmp_path):
    (_, row) = rows_of(evaluated("不同", baseline_says="相同"))
    assert row[3:] == ["70.00!", "30.00", "+40.00", "±", "9.21", "70.00", "+0.00", "±", "0.00"]
    figures = json.loads((tmp_path / "out/comparison.json").read_text())["afqmc"]["accuracy"]
    assert (figures["majority"]["score"], figures["baseline"]["starred"]) == (70, False)


@pytest.mark.parametrize("right, is_starred", [(120, False), (144, False), (190, True)])
def test_a_star_needs_a_clear_gain_over_the_majority_answer_too(right, is_starred):
    golds = random.Random(0).sample("甲" * 140 + "乙" * 60, 200)

    def answers(count):
        items = [Item(str(n), {"text": str(n)}, [gold], ["甲", "乙"]) for n, gold in enumerate(golds)]
        said = [gold if n < count else "甲乙".replace(gold, "") for n, gold in enumerate(golds)]
        details = {"choices": [{"choice": "甲"}, {"choice": "乙"}]}
        return {"afqmc": [Outcome(x, "", y, x.answers[0], details) for x, y in zip(items, said, strict=True)]}

    table = format_comparison(compare([TASKS["afqmc"]], answers(right), {"baseline": answers(60)}))
    assert ("*" in table.splitlines()[1]) == is_starred and "!" not in table


def test_one_text_or_one_position_for_all_is_marked_and_guessing_is_not(made_up, tmp_path):
    write_tasks(tmp_path, 30)
    tokenizer = made_up.tokenizer
    assert '"天地"' in run_task(Guesser(tokenizer, says="天地"), "webqa", tmp_path)[0].near_constant
    assert "choice 1" in run_task(Biased(tokenizer, "nothing"), "c3", tmp_path)[0].near_constant
    for name in ("webqa", "c3", "afqmc"):
        assert not run_task(Guesser(tokenizer), name, tmp_path)[0].near_constant


def test_a_limit_takes_a_seeded_sample_of_a_file_that_is_sorted_by_label(made_up, tmp_path):
    write_afqmc(tmp_path, "0" * 200 + "1" * 200)

    def sample(**options):
        _, samples = run_task(Guesser(made_up.tokenizer), "afqmc", tmp_path, **options)
        return {each["id"]: each["gold"] for each in samples}

    chosen = sample(limit=60)
    assert len(chosen) == 60 and 18 < Counter(chosen.values())["相同"] < 42
    assert chosen == sample(limit=60) != sample(limit=60, seed=1)
    assert sample(limit=20).keys() < chosen.keys()


def test_a_passage_counts_only_with_all_its_blanks(made_up, tmp_path):
    context = "天[BLANK1]地[BLANK2]玄[BLANK3]"
    passage = {"choices": ["日月", "寒暑", "秋收"], "answers": [0, 1, 2]}
    passages = [passage | {"context_id": f"P{n}", "context": x + context} for n, x in enumerate(ALPHABET)]
    write(tmp_path / "cmrc2019/cmrc2019_dev.json", {"data": passages})
    result, samples = run_task(Guesser(made_up.tokenizer), "cmrc2019", tmp_path, limit=10)
    assert sorted(Counter(each["id"].split(":")[0] for each in samples).values()) == [1, 3, 3, 3]
    assert result.scores["passage_accuracy"].chance == pytest.approx(100 / 27)


def test_a_model_whose_scores_are_not_numbers_gets_no_score(made_up, tmp_path):
    """Every tie goes to the first choice, which would pass for an answer."""
    model = Guesser(made_up.tokenizer)
    model.score_continuations = lambda pairs: [np.full(len(ids), np.nan) for _, ids in pairs]
    with pytest.raises(UserError, match="not a number"):
        run_task(model, "afqmc", made_up.data)


def test_prompts_for_a_baseline_need_a_baseline(evaluated):
    with pytest.raises(SystemExit, match="--baseline_prompts needs --baseline"):
        evaluated("相同", "--baseline_prompts=tuning")

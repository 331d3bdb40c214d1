from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.report.verdict import Preview, judge


def run(*scores, prompt="sks toy"):
    return [Preview(step=100 * index, pictures={prompt: []}, scores=each) for index, each in enumerate(scores)]


def scored(subject, prompt=0.3, variety=0.3, **more):
    return {"subject_fidelity": subject, "prompt_fidelity": prompt, "variety": variety, "photo_variety": 0.2, **more}


def test_the_best_likeness_wins_unless_it_comes_of_overfitting():
    verdict = judge(run(scored(0.3), scored(0.6), scored(0.7, 0.26, 0.11), scored(0.8, 0.25), scored(0.9, 0.3, 0.09)))
    assert (verdict.recommended, verdict.ranking) == (200, [200, 100])
    assert list(verdict.overfitted) == [300, 400]
    assert "follow their prompts less" in verdict.overfitted[300][0]
    assert "all alike" in verdict.overfitted[400][0]


def test_when_every_step_is_overfitted_the_earliest_is_the_least_bad():
    assert judge(run(scored(0.3), scored(0.8, 0.1), scored(0.9, 0.1))).recommended == 100


def test_neither_the_base_model_nor_an_unscored_step_is_recommended():
    assert judge([]).recommended is None
    assert judge(run(scored(0.9), {"fixed_noise_loss": 0.1})).recommended is None


def test_drift_is_measured_from_the_base_model_towards_the_photos():
    drifts = (scored(0.5, class_drift=drift) for drift in (0.4, 0.59, 0.61))  # the photos are 0.8 alike
    assert judge(run(*drifts)).drifted == [200]


def test_previews_of_other_prompts_are_not_compared():
    before, after = run(scored(0.3), scored(0.9)), run({}, {}, scored(0.5, 0.2), prompt="sks toy in the snow")
    verdict = judge([*before, after[-1]])
    assert (verdict.recommended, verdict.overfitted) == (200, {})


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.dictionaries(st.sampled_from(list(scored(0))), st.floats(-1, 1), min_size=2), max_size=8))
def test_the_recommendation_never_returns_to_a_checkpoint_that_may_be_pruned(scores):
    previews = run(*scores)
    for count in range(1, len(previews) + 1):
        before = judge(previews[: count - 1]).recommended
        assert judge(previews[:count]).recommended in (before, previews[count - 1].step)

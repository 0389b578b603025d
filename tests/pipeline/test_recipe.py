import pytest

from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import choose_recipe, flat_start_recipe


@pytest.mark.parametrize(
    ("hours", "options", "order"),
    [
        (0.1, {}, 4),
        (0.1, {"init": "model"}, 2),
        (2, {"init": "model"}, 4),
        (0.1, {"init": "model", "ngram_order": 3}, 3),
    ],
)
def test_only_fine_tuning_on_little_speech_takes_a_bigram(hours, options, order):
    assert choose_recipe(hours, TrainOptions(**options)).ngram_order == order


def test_the_network_grows_with_the_corpus_and_keeps_aligned_sizes():
    recipes = [choose_recipe(hours, TrainOptions()) for hours in (0.01, 0.5, 3, 40, 1000, 20_000)]
    for name in ("dim", "bottleneck_dim", "layers", "leaves", "minibatch_size"):
        sizes = [getattr(recipe, name) for recipe in recipes]
        assert sizes == sorted(sizes) and sizes[0] < sizes[-1] == sizes[-2]
    assert all(recipe.dim % 64 == recipe.bottleneck_dim % 16 == 0 for recipe in recipes)


@pytest.mark.parametrize("name", ["dim", "bottleneck_dim", "layers", "minibatch_size"])
def test_the_flat_start_is_no_larger_than_what_is_asked_for(name):
    assert getattr(flat_start_recipe(50, TrainOptions(**{name: 4})), name) == 4
    assert flat_start_recipe(50, TrainOptions(**{name: 32 * 64})) == flat_start_recipe(50, TrainOptions())

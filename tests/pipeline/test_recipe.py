import itertools

import pytest

from chain.data.augment import AugmentOptions
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import choose_recipe, natural_share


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


def test_convolution_needs_bands_a_gpu_and_some_hours():
    chosen = {
        (hours, bands, gpu)
        for hours, bands, gpu in itertools.product((0.1, 5), (False, True), (False, True))
        if choose_recipe(hours, TrainOptions(), has_bands=bands, on_gpu=gpu).convolution
    }
    assert chosen == {(5, True, True)}


def test_more_copies_take_no_more_steps():
    epochs = [choose_recipe(5, TrainOptions(augment=AugmentOptions(n))).epochs for n in (0, 3)]
    assert epochs[0] == 2 * epochs[1]


def test_kaldis_copies_at_other_speeds_do_not_count_as_more_speech():
    assert (
        natural_share(["sp0.9-a-0", "a-0", "sp1.1-a-0"])
        == natural_share(["sp0.9-a", "sp1.0-a", "sp1.1-a"])
        == 1 / 3
    )
    assert natural_share(["spk1-a", "sp2-b"]) == natural_share(["sp0.9-a"]) == 1

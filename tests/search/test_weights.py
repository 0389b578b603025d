from chain.search.weights import Weights, best_candidate, candidates_around


def test_the_best_weights_are_the_nearest_of_those_with_fewest_errors():
    for default, nearest in [(Weights(), Weights(1.3, 0)), (Weights(0.85, 0.5), Weights(1.3, 0.5))]:
        candidates = candidates_around(default)
        hypotheses = {"u": [("a",) if weights.lm_weight > 1.25 else ("b",) for weights in candidates]}
        assert candidates[best_candidate({"u": ("a",)}, hypotheses)] == nearest
        assert candidates[best_candidate({"u": ("c",)}, hypotheses)] == default

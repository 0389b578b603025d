import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import ChainError
from chain.nnet.descriptor import Descriptor

NODES = {"a": np.sin, "b.relu": np.cos}


def compound(inner):
    """(text, value as a function of t) of each operation that keeps the dimension."""
    small = st.integers(-4, 4)
    return st.one_of(
        st.builds(lambda x, k: (f"Offset({x[0]},{k})", lambda t: x[1](t + k)), inner, small),
        st.builds(lambda x, m: (f"Round({x[0]}, {m})", lambda t: x[1](t // m * m)), inner, st.integers(1, 4)),
        st.builds(lambda x, k: (f"ReplaceIndex({x[0]}, t, {k})", lambda t: x[1](0 * t + k)), inner, small),
        st.builds(lambda x, s: (f"Scale({s / 2}, {x[0]})", lambda t: s / 2 * x[1](t)), inner, small),
        st.builds(lambda x, y: (f"Sum({x[0]} , {y[0]})", lambda t: x[1](t) + y[1](t)), inner, inner),
    )


LEAVES = st.sampled_from([*NODES.items(), ("Const(1.5, 1)", lambda t: 1.5 + 0 * t)])


@given(st.lists(st.recursive(LEAVES, compound, max_leaves=5), min_size=1, max_size=3), st.integers(-3, 3))
def test_normal_form_has_the_expressions_value(expressions, offset):
    descriptor = Descriptor.parse(f"Offset(Append({', '.join(text for text, _ in expressions)}), {offset})")
    t = np.arange(-7, 8)
    for form in (descriptor, Descriptor.parse(str(descriptor))):
        for part, (_, value) in zip(form.parts(), expressions, strict=True):
            total = part.constant + sum(term.scale * NODES[term.node](term.times(t)) for term in part.terms)
            np.testing.assert_allclose(total, value(t + offset), rtol=1e-5, atol=1e-5)  # six digits in text


@pytest.mark.parametrize(
    "text, normal",
    [
        ("Offset(Offset(a,1),-1)", "a"),
        ("Scale(0.4, ReplaceIndex(a, t, 0))", "ReplaceIndex(Scale(0.4, a), t, 0)"),
        ("Sum(a,b,c)", "Sum(a, Sum(b, c))"),
        ("Offset(Append(a, Append(b, c)), 2, 0)", "Append(Offset(a, 2), Offset(b, 2), Offset(c, 2))"),
    ],
)
def test_text_is_kaldis_normal_form(text, normal):
    assert str(Descriptor.parse(text)) == normal


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "a b",
            "Append(a",
            "Append()",
            "Offset(a, x)",
            "Offset(a, 1, 1)",
            "Round(a, 0)",
            "Switch(a, b)",
        ),
        *("ReplaceIndex(a, x, 0)", "Sum(Append(a, b), c)", "Scale(nan, a)", "Offset(a, 99999)"),
        pytest.param("Sum(" * 5000 + "a" + ")" * 5000, id="deep"),
    ],
)
def test_malformed(text):
    with pytest.raises(ChainError, match="descriptor"):
        Descriptor.parse(text)

"""Random layouts, masks and sizes against stock. `test_properties.py` says how to run more."""

import attention_cases as cases
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from outcomes import examples
from support import IS_OLD


@st.composite
def sizes(draw, heads):
    length = draw(st.integers(4, 70))
    keys = draw(st.sampled_from([length, length, length + 9, max(length - 3, 4)]))
    return cases.Sizes(draw(st.integers(1, 3)), length, keys, *heads)


@st.composite
def attentions(draw):
    heads = draw(st.sampled_from([(1, 1), (2, 1), (4, 2), (6, 2), (3, 3)]))
    masks = draw(
        st.lists(
            st.tuples(st.sampled_from(cases.MASKS), st.sampled_from(cases.KINDS[:3])), max_size=2
        )
    )
    open_dims = draw(st.sampled_from([(), (0,), (1,), (0, 1)]))
    first, other = draw(sizes(heads)), draw(sizes(heads))
    fixed = {0: ["batch"], 1: ["queries", "keys"]}
    other = other._replace(
        **{n: getattr(first, n) for at in fixed if at not in open_dims for n in fixed[at]}
    )
    batches = [(own, draw(st.sampled_from(cases.PADDINGS))) for own in (first, other)]
    return draw(st.sampled_from(cases.LAYOUTS)), masks, open_dims, batches


@pytest.mark.filterwarnings("ignore:.*below this step's floor")
@examples(0.25)
@given(attentions(), st.sampled_from([None, 0]), st.just(False) if IS_OLD else st.booleans())
def test_random_attention_gives_stocks_results(attention, budget, jit_compile):
    layout, masks, open_dims, batches = attention

    def attend(q, k, v, tokens):
        def weigh(s):
            for mask, kind in masks[1:]:
                seen = mask(s, tokens)
                hidden = (1 - tf.cast(seen, s.dtype)) * cases.low(s)
                s = s + hidden if kind is cases.added else tf.where(seen, s, cases.low(s))
            return masks[0][1](s, masks[0][0](s, tokens)) if masks else tf.nn.softmax(s)

        return layout(q, k, v, weigh)

    tensors = [cases.inputs(*batch) for batch in batches]
    cases.check(
        attend, *tensors, open_dims=open_dims, jit_compile=jit_compile, memory_budget=budget
    )

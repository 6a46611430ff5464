import doctest
import inspect
from functools import partial

import keras
import pytest
import tensorflow as tf
from support import WIDTH, data, loss_of

import memory_saving_gradients as msg

PUBLIC = {name: getattr(msg, name) for name in msg.__all__}
PUBLIC |= {name: getattr(msg.policies, name) for name in msg.policies.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example_that_runs(name, monkeypatch):
    # AutoGraph cannot map the lines of a doctest.
    monkeypatch.setattr(tf, "function", partial(tf.function, autograph=False))
    layers = [keras.layers.Dense(WIDTH, "tanh", use_bias=False) for _ in range(24)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    model.compile("sgd", "mse")
    names = {"tf": tf, "msg": msg, "model": model, "x": tf.constant(data())}
    names["loss_fn"] = lambda x: loss_of(model(x))
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, "", 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed

"""A loop that keeps its carry once a segment, and replays each segment to differentiate it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from . import private
from .loop_step import LoopStep
from .region import is_differentiable

Tensors = list[tf.Tensor]


class Loop:
    def __init__(self, step: LoopStep, init: Tensors, xs: Tensors) -> None:
        self._step, self._init, self._xs = step, init, xs
        self._y_specs = step.output_specs[len(init) :]
        known = next((x.shape[0] for x in xs if x.shape[0] is not None), None)
        self._known = known
        if known is None:
            self._length = tf.shape(xs[0])[0]
            root = tf.cast(tf.sqrt(tf.cast(self._length, tf.float32)), tf.int32)
            self._span = tf.maximum(root, 1)
        else:
            self._length, self._span = known, max(math.isqrt(known), 1)
        self._segments = (self._length + self._span - 1) // self._span
        self._checkpoints: Tensors = []
        self._records: Tensors = []

    def run(self) -> Tensors:
        """The last carry and the stacked outputs."""
        if self._known == 0:
            return [*self._init, *map(_empty, self._y_specs)]
        count, specs = len(self._init), [*self._y_specs, *self._step.record_specs]

        def segment(index: Any, state: Any) -> Any:
            carry, checkpoints, arrays = state

            def step(offset: Any, state: Any) -> Any:
                at = index * self._span + offset
                inputs = [*state[0], *(tf.gather(x, at) for x in self._xs)]
                outputs, records = self._step.run(inputs, self._step.constants)
                return self._carried(outputs), _write(state[1], at, [*outputs[count:], *records])

            checkpoints = _write(checkpoints, index, carry)
            carry, arrays = _repeat(self._steps_in(index), self._span, step, (carry, arrays))
            return carry, checkpoints, arrays

        state = self._init, _arrays(self._init, self._segments), _arrays(specs, self._length)
        carry, checkpoints, arrays = _repeat(self._segments, self._segments, segment, state)
        self._checkpoints = self._stack(checkpoints, self._init, None)
        stacked = self._stack(arrays, specs, self._known)
        self._records = stacked[len(self._y_specs) :]

        outputs = [*carry, *stacked[: len(self._y_specs)]]
        self._outputs, self._inputs = outputs, [*self._init, *self._xs, *self._step.constants]
        if not (_floats(outputs) and _floats(self._inputs)):
            return outputs
        rerouted = private.with_gradient(_floats(outputs), _floats(self._inputs), self._gradient)
        return _with_floats(outputs, rerouted)

    def _gradient(self, incoming: Sequence[Any]) -> list[Any]:
        carried, constants = _floats(self._init), _floats(self._step.constants)
        seeds = [None if seed is None else tf.convert_to_tensor(seed) for seed in incoming]
        y_seeds = seeds[len(carried) :]
        connected: list[bool] = []

        def segment(done: Any, state: Any) -> Any:
            carry_seeds, totals, x_arrays = state
            index = self._segments - 1 - done
            slopes = self._segment_gradients(index, carry_seeds, y_seeds, connected)
            x_slopes = slopes[len(carried) : len(slopes) - len(constants)]

            def store(offset: Any, arrays: Any) -> Any:
                rows = [tf.gather(slope, offset) for slope in x_slopes]
                return _write(arrays, index * self._span + offset, rows)

            if x_arrays:
                x_arrays = _repeat(self._steps_in(index), self._span, store, x_arrays)
            totals = [
                t + s for t, s in zip(totals, slopes[len(slopes) - len(constants) :], strict=True)
            ]
            return _shaped_like(slopes, carried), _shaped_like(totals, constants), x_arrays

        x_specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in _floats(self._xs)]
        first = [tf.zeros_like(c) if s is None else s for c, s in zip(carried, seeds, strict=False)]
        state = (
            _shaped_like(first, carried),
            [*map(tf.zeros_like, constants)],
            _arrays(x_specs, self._length),
        )
        carry_slopes, totals, x_arrays = _repeat(self._segments, self._segments, segment, state)
        slopes = [*self._stack(x_arrays, x_specs, self._known), *totals]
        used = connected[len(carried) :]
        return [
            *carry_slopes,
            *(s if is_used else None for s, is_used in zip(slopes, used, strict=True)),
        ]

    def _segment_gradients(
        self, index: Any, carry_seeds: Tensors, y_seeds: list[Any], connected: list[bool]
    ) -> Tensors:
        """Replays a segment as a loop of its own, which TensorFlow then differentiates."""
        # XLA needs every segment to have one size, so a short last one repeats its last row.
        rows = tf.minimum(index * self._span + tf.range(self._span), self._length - 1)
        first = _shaped_like([tf.gather(kept, index) for kept in self._checkpoints], self._init)
        xs = [tf.gather(x, rows) for x in self._xs]
        constants = _with_floats(
            self._step.constants, [*map(tf.identity, _floats(self._step.constants))]
        )
        specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in xs]
        sources = [
            array.unstack(x) for array, x in zip(_arrays(specs, self._span), xs, strict=True)
        ]
        seeded = [at for at, seed in enumerate(y_seeds) if seed is not None]

        def step(offset: Any, state: Any) -> Any:
            records = [tf.gather(record, index * self._span + offset) for record in self._records]
            inputs = [*state[0], *(source.read(offset) for source in sources)]
            outputs = self._step.replay(inputs, constants, records)
            ys = _floats(outputs[len(first) :])
            return self._carried(outputs), _write(state[1], offset, [ys[at] for at in seeded])

        arrays = _arrays([_floats(self._y_specs)[at] for at in seeded], self._span)
        last, arrays = _repeat(self._steps_in(index), self._span, step, (first, arrays))
        inputs = _floats([*first, *xs, *constants])
        slopes = private.stock_gradients(
            [*_floats(last), *(array.stack() for array in arrays)],
            inputs,
            [*carry_seeds, *(tf.gather(y_seeds[at], rows) for at in seeded)],
            stop_gradients=inputs,
        )
        connected[:] = [slope is not None for slope in slopes]
        return [
            tf.zeros_like(x) if slope is None else tf.convert_to_tensor(slope)
            for x, slope in zip(inputs, slopes, strict=True)
        ]

    def _steps_in(self, index: Any) -> Any:
        return tf.minimum(self._span, self._length - index * self._span)

    def _carried(self, outputs: Tensors) -> Tensors:
        return _shaped_like(outputs, self._init)

    def _stack(self, arrays: list[Any], specs: Sequence[Any], length: int | None) -> Tensors:
        stacks = []
        for array, spec in zip(arrays, specs, strict=True):
            if spec.shape.is_fully_defined() or self._known:
                stack = array.stack()
            else:
                # An empty array cannot be stacked while its elements' sizes are unknown.
                stack = tf.cond(tf.greater(self._length, 0), array.stack, partial(_empty, spec))
            stack.set_shape(tf.TensorShape([length]).concatenate(spec.shape))
            stacks.append(stack)
        return stacks


def _repeat(count: Any, most: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    # Iterations in parallel would replay several segments at once.
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, state: (index + 1, body(index, state)),
        (0, state),
        parallel_iterations=1,
        maximum_iterations=most,
    )[1]


def _empty(spec: Any) -> tf.Tensor:
    sizes = spec.shape.as_list() if spec.shape else []
    return tf.zeros([0, *(size or 0 for size in sizes)], spec.dtype)


def _arrays(specs: Sequence[Any], size: Any) -> list[Any]:
    return [tf.TensorArray(s.dtype, size, element_shape=s.shape, infer_shape=False) for s in specs]


def _write(arrays: list[Any], index: Any, values: Tensors) -> list[Any]:
    return [array.write(index, value) for array, value in zip(arrays, values, strict=True)]


def _floats(items: Sequence[Any]) -> list[Any]:
    return list(filter(is_differentiable, items))


def _with_floats(items: Sequence[Any], floats: Sequence[Any]) -> list[Any]:
    remaining = iter(floats)
    return [next(remaining) if is_differentiable(item) else item for item in items]


def _shaped_like(tensors: Tensors, models: Tensors) -> Tensors:
    """The first tensors, with static shapes at least as exact, as a loop's variables must have."""
    for tensor, model in zip(tensors, models, strict=False):
        tensor.set_shape(model.shape)
    return tensors[: len(models)]

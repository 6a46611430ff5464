"""A loop that keeps its carry once a segment, and replays each segment to differentiate it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ..._analysis.effects import is_differentiable
from ..._tensorflow import formulas
from .body import LoopBody

Tensors = list[tf.Tensor]


_NAME = "scan_loop"


def is_scan(loop: tf.Operation) -> bool:
    return _NAME in loop.name


def run_loop(body: LoopBody, init: Tensors, xs: Tensors) -> Tensors:
    """The last carry and the stacked outputs."""
    loop = _Loop(body, init, xs, body.constants)
    if loop.known_length == 0:
        return [*init, *map(_empty, body.output_specs[len(init) :])]
    # A tape that could be differentiated again would have the loop keep all its iterations.
    with formulas.unrecorded():
        outputs, checkpoints, records = loop.forward()
    inputs, kept = [*init, *xs, *body.constants], [*outputs, *checkpoints, *records]
    if not (_floats(outputs) and _floats(inputs)):
        return outputs
    counts = len(init), len(xs), len(outputs)
    return formulas.with_gradient(kept, inputs, partial(_gradient, body, counts))[: len(outputs)]


def _gradient(
    body: LoopBody, counts: tuple[int, int, int], kept: Tensors, inputs: Tensors, seeds: list[Any]
) -> list[Any]:
    """It closes over no tensor, so it also serves a copy of the loop in another loop's body."""
    carried, rows, outputs = counts
    init, xs, constants = inputs[:carried], inputs[carried:][:rows], inputs[carried + rows :]
    dense = [None if seed is None else tf.convert_to_tensor(seed) for seed in seeds]

    def seeds_of(part: slice) -> list[Any]:
        return [s for s, t in zip(dense[part], kept[part], strict=True) if is_differentiable(t)]

    slopes = _Loop(body, init, xs, constants).backward(
        kept[outputs:][:carried],
        kept[outputs + carried :],
        seeds_of(slice(outputs)),
        seeds_of(slice(outputs, outputs + carried)),
    )
    remaining = iter(slopes)
    return [next(remaining) if is_differentiable(tensor) else None for tensor in inputs]


class _Loop:
    def __init__(self, body: LoopBody, init: Tensors, xs: Tensors, constants: Tensors) -> None:
        self._body, self._init, self._xs, self._constants = body, init, xs, constants
        self._y_specs = body.output_specs[len(init) :]
        known = next((x.shape[0] for x in xs if x.shape[0] is not None), None)
        self.known_length = known
        if known is None:
            self._length = tf.shape(xs[0])[0]
            root = tf.cast(tf.sqrt(tf.cast(self._length, tf.float32)), tf.int32)
            self._span = tf.maximum(root, 1)
        else:
            self._length, self._span = known, max(math.isqrt(known), 1)
        self._segments = (self._length + self._span - 1) // self._span

    def forward(self) -> tuple[Tensors, Tensors, Tensors]:
        """The outputs, each segment's first carry, and the results of effects."""
        count, specs = len(self._init), [*self._y_specs, *self._body.record_specs]

        def segment(index: Any, state: Any) -> Any:
            carry, checkpoints, arrays = state

            def iteration(offset: Any, state: Any) -> Any:
                at = index * self._span + offset
                inputs = [*state[0], *(tf.gather(x, at) for x in self._xs)]
                outputs, records = self._body.run(inputs, self._constants)
                return self._carried(outputs), _write(state[1], at, [*outputs[count:], *records])

            checkpoints = _write(checkpoints, index, carry)
            carry, arrays = _repeat(
                self._iterations_in(index), self._span, iteration, (carry, arrays)
            )
            return carry, checkpoints, arrays

        state = self._init, _arrays(self._init, self._segments), _arrays(specs, self._length)
        carry, checkpoints, arrays = _repeat(self._segments, self._segments, segment, state)
        stacked, ys = self._stack(arrays, specs, self.known_length), len(self._y_specs)
        return [*carry, *stacked[:ys]], self._stack(checkpoints, self._init, None), stacked[ys:]

    def backward(
        self, checkpoints: Tensors, records: Tensors, seeds: list[Any], checkpoint_seeds: list[Any]
    ) -> list[Any]:
        """The gradients of the inputs that have any. A second derivative seeds the checkpoints."""
        carried, constants = _floats(self._init), _floats(self._constants)
        y_seeds = seeds[len(carried) :]
        connected: list[bool] = []

        def segment(done: Any, state: Any) -> Any:
            carry_seeds, totals, x_arrays = state
            index = self._segments - 1 - done
            first = _shaped_like([tf.gather(kept, index) for kept in checkpoints], self._init)
            slopes = self._segment_gradients(index, first, records, carry_seeds, y_seeds, connected)
            x_slopes = slopes[len(carried) : len(slopes) - len(constants)]

            def store(offset: Any, arrays: Any) -> Any:
                rows = [tf.gather(slope, offset) for slope in x_slopes]
                return _write(arrays, index * self._span + offset, rows)

            if x_arrays:
                x_arrays = _repeat(self._iterations_in(index), self._span, store, x_arrays)
            totals = [
                t + s for t, s in zip(totals, slopes[len(slopes) - len(constants) :], strict=True)
            ]
            carry_slopes = [
                slope if seed is None else slope + tf.gather(seed, index)
                for slope, seed in zip(slopes, checkpoint_seeds, strict=False)
            ]
            return _shaped_like(carry_slopes, carried), _shaped_like(totals, constants), x_arrays

        x_specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in _floats(self._xs)]
        last = [tf.zeros_like(c) if s is None else s for c, s in zip(carried, seeds, strict=False)]
        state = (
            _shaped_like(last, carried),
            [*map(tf.zeros_like, constants)],
            _arrays(x_specs, self._length),
        )
        carry_slopes, totals, x_arrays = _repeat(self._segments, self._segments, segment, state)
        slopes = [*self._stack(x_arrays, x_specs, self.known_length), *totals]
        used = connected[len(carried) :]
        return [
            *carry_slopes,
            *(s if is_used else None for s, is_used in zip(slopes, used, strict=True)),
        ]

    def _segment_gradients(
        self,
        index: Any,
        first: Tensors,
        records: Tensors,
        carry_seeds: Tensors,
        y_seeds: list[Any],
        connected: list[bool],
    ) -> Tensors:
        """Replays a segment as a loop of its own, which TensorFlow then differentiates."""
        # XLA needs every segment to have one size, so a short last one repeats its last row.
        rows = tf.minimum(index * self._span + tf.range(self._span), self._length - 1)
        xs = [tf.gather(x, rows) for x in self._xs]
        constants = _with_floats(self._constants, [*map(tf.identity, _floats(self._constants))])
        specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in xs]
        sources = [
            array.unstack(x) for array, x in zip(_arrays(specs, self._span), xs, strict=True)
        ]
        seeded = [at for at, seed in enumerate(y_seeds) if seed is not None]

        def iteration(offset: Any, state: Any) -> Any:
            recorded = [tf.gather(record, index * self._span + offset) for record in records]
            inputs = [*state[0], *(source.read(offset) for source in sources)]
            outputs = self._body.replay(inputs, constants, recorded)
            ys = _floats(outputs[len(first) :])
            return self._carried(outputs), _write(state[1], offset, [ys[at] for at in seeded])

        arrays = _arrays([_floats(self._y_specs)[at] for at in seeded], self._span)
        last, arrays = _repeat(self._iterations_in(index), self._span, iteration, (first, arrays))
        inputs = _floats([*first, *xs, *constants])
        slopes = formulas.stock_gradients(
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

    def _iterations_in(self, index: Any) -> Any:
        return tf.minimum(self._span, self._length - index * self._span)

    def _carried(self, outputs: Tensors) -> Tensors:
        return _shaped_like(outputs, self._init)

    def _stack(self, arrays: list[Any], specs: Sequence[Any], length: int | None) -> Tensors:
        stacks = []
        for array, spec in zip(arrays, specs, strict=True):
            if spec.shape.is_fully_defined() or self.known_length:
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
        name=_NAME,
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

"""Runs one of a Keras model's three steps: picks a trace for each batch, and watches it."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import tensorflow as tf

from .._analysis import costs
from .._analysis.constants import static_bytes
from .._mistakes import UsageError
from .._options import Options, Owner
from .._pipeline.advice import less_input
from .._report.plan import Plan, details_of
from .._report.units import format_bytes
from .._tensorflow import cards, keras_classes, keras_data
from .batches import Seen, leaves, look_at
from .buckets import Bucket, Buckets, Sizes, sizes_of
from .gauge import Gauge

WORK = {"train": "training", "test": "evaluation", "predict": "prediction"}

# A plan is made anew once other tensors have taken this share of the room that it left.
_CROWDED = 0.5

Function = Callable[[Any], Any]


class _NoPlanFitsError(UsageError):
    """Ends the trace of a tentative bucket. It never reaches the user."""


@dataclass
class Run:
    """One call of the step's function."""

    bucket: Bucket
    batches: list[Any] | None = None
    is_given_up: bool = False
    others: dict[str, int] = field(default_factory=dict)
    """By device: the bytes that are neither the model's nor the batch's, when a trace began."""


class Runner:
    def __init__(self, model: Any, kind: str, source: Callable[[], Options | None]) -> None:
        """`source` gives None once the model is no longer followed."""
        self._model, self._kind, self._source = model, kind, source
        self._buckets, self._gauge = Buckets(), Gauge(model.distribute_strategy)
        self._unseen = Bucket({})
        """For batches that cannot be looked at, and for calls of the step from elsewhere."""
        self._remake: Callable[[], Function] | None = None
        self._spare: Function | None = None
        self._last: Function | None = None
        self._is_python = False
        self._thread, self._lock = threading.local(), threading.Lock()
        self._latest: Run | None = None
        self.plan: Plan | None = None
        """That of the last step."""
        self.has_run = False

    @property
    def plans(self) -> list[Plan]:
        return [bucket.plan for bucket in (*self._buckets.all, self._unseen) if bucket.plan]

    @property
    def run(self) -> Run | None:
        """The call that the trace now under way serves. Replicas trace in threads of their own."""
        is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        return getattr(self._thread, "run", None) or (self._latest if is_replica else None)

    @property
    def bucket(self) -> Bucket:
        """That of the trace now under way."""
        return run.bucket if (run := self.run) else self._unseen

    def watch(self, function: Function, remake: Callable[[], Function]) -> Function:
        """`remake` gives another such function, which has no traces yet."""
        self._spare, self._last, self._remake = function, None, remake
        self._is_python = not isinstance(function, tf.types.experimental.GenericFunction)
        self.forget()

        def watching(iterator: Any) -> Any:
            if not (tf.executing_eagerly() and self._source()):
                return (self._last or function)(iterator)
            return self._step(look_at(self._model, iterator, self._is_python))

        return watching

    def forget(self, is_stale: Callable[[Plan], bool] | None = None) -> None:
        """Each bucket keeps its sizes, and is traced again when it is next used."""
        for bucket in (*self._buckets.all, *[self._unseen] * (is_stale is None)):
            if is_stale is None or (bucket.plan and is_stale(bucket.plan)):
                bucket.function = bucket.inner = bucket.plan = None
                bucket.is_open = False

    def make_room(self, total: Callable[[str], int]) -> None:
        """For tensors that have come since a plan was made, such as an optimizer's state."""

        def is_crowded(plan: Plan) -> bool:
            device = max(plan.devices, key=lambda name: plan.devices[name].peak_bytes)
            room = total(device) - plan.resident_bytes - plan.peak_bytes
            held = cards.in_use(device, self._model.distribute_strategy) or self._own_bytes(device)
            return 0 < _CROWDED * room < held - plan.resident_bytes

        self.forget(is_crowded)

    def owner(self, ceiling: int) -> tuple[Bucket, Owner]:
        """For a trace that starts now."""
        run = self.run or Run(self._unseen)
        bucket, options = run.bucket, self._source()

        def held(device: str) -> int:
            return run.others.get(device, 0) + self._own_bytes(device)

        def on_plan(plan: Plan) -> None:
            is_in_bytes = options and not options.may_grow
            is_tentative = bucket.is_tentative and bucket.is_open
            if is_tentative and is_in_bytes and details_of(plan).is_below_floor:
                run.is_given_up = True
                raise _NoPlanFitsError
            bucket.plan, bucket.steps, bucket.measured = plan, 0, 0

        if options and options.device_memory is not None:
            device = costs.device_name(tf.no_op().device if tf.inside_function() else "")
            fed = [t for t in leaves(run.batches) if isinstance(t, tf.Tensor)]
            here = sum(static_bytes(t) for t in fed if costs.device_name(t.device) == device)
            run.others.setdefault(
                device, max(cards.in_use(device) - self._own_bytes(device) - here, 0)
            )
        is_following = run.batches is not None
        return bucket, Owner(
            on_plan, held, WORK[self._kind], is_following, self._gauge.stretch(bucket), ceiling
        )

    def _own_bytes(self, device: str) -> int:
        """Of the model's variables and its optimizer's. A step of evaluation touches only some."""
        variables = keras_classes.variables_of(self._model)
        return sum(static_bytes(v) for v in variables if costs.device_name(v.device) == device)

    def _step(self, seen: Seen) -> Any:
        fed, options = sizes_of(seen.batches or ()), self._source()
        while True:
            run = self._thread.run = self._latest = Run(self._bucket(seen, fed), seen.batches)
            try:
                result = self._watched(run, partial(run.bucket.function, seen.feed()), fed, options)
            except tf.errors.ResourceExhaustedError as error:
                advice = _when_out_of_memory(error, run.bucket.plan, options, self._kind)
                raise type(error)(
                    error.node_def, error.op, f"{error.message}\n\n{advice}"
                ) from None
            except Exception:
                # AutoGraph may have changed the error's type.
                if not run.is_given_up:
                    raise
                self._buckets.give_up(run.bucket)
                continue
            finally:
                self._thread.run = self._latest = None
            self.has_run = True
            is_kept_off = self._kind == "predict" and options and options.device_memory is not None
            return keras_data.to_host(result) if is_kept_off else result

    def _bucket(self, seen: Seen, fed: Sizes) -> Bucket:
        with self._lock:
            bucket = self._unseen if seen.batches is None else self._buckets.find(fed)
            if bucket.function is None:
                assert self._remake
                bucket.function, self._spare = self._spare or self._remake(), None
            self._last = bucket.function
            return bucket

    def _watched(
        self, run: Run, step: Callable[[], Any], fed: Sizes, options: Options | None
    ) -> Any:
        bucket, is_wrong = run.bucket, False
        if options and options.budget and options.budget.is_share and self._kind != "train":
            options = replace(options, budget=None)
        if options and run.batches and self._gauge.is_due(bucket, fed, options):
            result, is_wrong = self._gauge.run(step, bucket, fed, options)
        else:
            result = step()
        if not bucket.steps and run.batches:
            self._buckets.prune(bucket)
        self.plan, bucket.steps = bucket.plan, bucket.steps + 1
        if is_wrong:
            self.forget(lambda plan: self._gauge.is_tightened or plan is self.plan)
        return result


def _when_out_of_memory(
    error: tf.errors.OpError, plan: Plan | None, options: Options | None, kind: str
) -> str:
    if plan is None:
        return "memory_saving_gradients had made no plan for this step."
    details, total = details_of(plan), plan.peak_bytes + plan.resident_bytes
    text = (
        f"memory_saving_gradients expected this step of {details.work} to take "
        f"{format_bytes(plan.peak_bytes)} beside {format_bytes(plan.resident_bytes)} that is "
        "held already. "
    )
    if details.guessed:
        text += f"That rests on a guess at the size of {details.guessed[0]}. "
    smaller = less_input(details.batch)
    if details.is_at_floor:
        text += f"No plan needs less, so use {smaller}, or free other tensors."
    elif options and options.device_memory is not None:
        text += f"Pass a device_memory below {format_bytes(total)}, or use {smaller}."
    else:
        text += f'Pass device_memory="auto", or use {smaller}.'
    if kind != "train":
        return text
    # XLA takes all its memory before it runs anything.
    failed = re.findall(r"\{\{node (?:\w*PartitionedCall\w*/)*(\S+?)\}\}", error.message)[:1]
    if details.is_compiled or details.before_gradients.intersection(failed):
        return f"{text} No gradient of this batch had been applied."
    return (
        f"{text} Weights are updated during the backward pass, so some may have been updated for "
        "this batch and others not. Load saved weights if that matters."
    )

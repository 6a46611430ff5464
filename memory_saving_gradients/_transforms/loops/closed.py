"""Says why a loop, a conditional or a call keeps all that its gradient needs."""

import tensorflow as tf

from ..._analysis import bodies, contents, effects
from ..._ops import traits
from ..._tensorflow import graphs
from .. import inline
from ..change import Change
from .pairs import pairs_in


def is_open(change: Change, op: tf.Operation) -> bool:
    if any(opening.pair.forward is op for opening in change.openings):
        return True
    inner = (o for body in contents.bodies_of(op) for o in body.get_operations())
    return any(graphs.has_attribute(o, bodies.UNREAD) for o in inner)


def why_closed(change: Change, op: tf.Operation) -> str:
    if is_open(change, op):
        return "is replayed already, from its inputs, draws and carries"
    if op.type in traits.CALLS:
        reason = f", as {why}" if (why := inline.why_called(op)) else ""
        return f"is a call that must stay whole{reason}. Put checkpoint or scan inside it"
    pairs = pairs_in(change.extraction.step.backward, lambda _: False)
    if not any(pair.forward is op for pair in pairs):
        return (
            "had its gradient built for a persistent or a second tape, or by an earlier call. Use "
            "one tape that is not persistent, or scan"
        )
    effect = min(
        filter(effects.is_stateful, contents.kinds_inside([op])[op] - _HARMLESS), default=""
    )
    if effect:
        return f"is not worth replaying: it would keep the results of its effects, such as {effect}"
    return "is not worth replaying under these options"


_HARMLESS = traits.READS | traits.OPAQUE

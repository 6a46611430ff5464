"""The driver, which takes a step from its stock gradients to a built plan.

`stages` takes a gradient call in, and `whole_step` holds it until its function is finished.
`forward_step` does so for a step with no gradients. `planning` then works out the `limits`, makes
a `choice` among the passes' offers, and builds it. `describe` and `advice` write the report. Under
XLA, `compiler` checks the plan and may start it all again. `recount` only checks it.
"""

"""One file for each public way in, and the hooks that they need.

- Planned: `gradients`, `tape` and `keras`, with `mark` and `batch_size`. `keras_tracing` traces an
  enabled model, and `inner_models` warns where it cannot.
- Everywhere at once: `patch`, through `switch` and `imports`.
- By a fixed rule: `regions` and `loops`.
"""

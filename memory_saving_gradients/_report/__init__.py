"""Plans and profiles, as text and as pictures. Nothing in this package imports TensorFlow.

A `plan` and a `profile` list `tensors`. They print through `text` and `units`, and draw through
`views` and `page`. `progress` says what a slow planner is doing.
"""

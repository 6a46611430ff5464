"""The terms in which ops are described.

`record` has the fields, and `traits` the classes that an op may belong to. A rule is given one of
the `readings` of a graph. It answers in `labels`, in `windows` over `spans` of rows, or in
`formulas` over `symbols`. An emitter is given a chunk or a tile from `emitting`.
"""

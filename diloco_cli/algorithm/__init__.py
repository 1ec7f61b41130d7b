"""The maths of Decoupled DiLoCo (arXiv 2604.21428), in plain JAX. The paper calls an island a learner.

One round, for one of the model's `fragments`:

1. Each island sends its outer gradient, the anchor minus its parameters, compressed by one of the `codecs`.
2. The syncer combines those into one (`merge`).
3. It takes a step of the outer optimizer, and sends that back compressed (`outer`).
4. Each island moves its anchor by the step, writes it over its parameters, and compares the `checksum`.

An anchor is an island's copy of a fragment's last global values. Who takes part in a round, with what weight and when
is the protocol's business: see `rounds` and `pacing` in `protocol.coordinator`.

Unlike in the paper, a fragment takes rows from every tensor, RDA works on each row, and both directions are compressed.
"""

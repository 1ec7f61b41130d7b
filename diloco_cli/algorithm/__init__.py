"""The maths of DiLoCo, in plain JAX. One round, for one of the model's `fragments`:

1. Each island sends its outer gradient, the anchor minus its parameters, compressed by one of the `codecs`.
2. The syncer combines those into one (`merge`).
3. It takes a step of Nesterov SGD, and sends that back compressed (`outer`).
4. Each island moves its anchor by the step, writes it over its parameters, and compares the `checksum`.
"""

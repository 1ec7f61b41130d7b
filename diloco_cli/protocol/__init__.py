"""The protocol. Nothing here opens a socket, file or thread, or reads a clock.

`Coordinator` and `SyncerShard` (the syncer's side) and `Participant` (an island's) take events and return actions. They
treat payloads as opaque and import no JAX; `algorithm` is what their drivers do with payloads.

Whatever the network reorders, repeats or drops, they keep these promises:

- At equal versions, every anchor and the syncer's copy are the same bits.
- A contribution is merged at most once, and only against the version it was computed from.
- A contribution that is not finite, or far larger than the other islands' ones, never reaches the global model.
- A sequence has one leaseholder at a time. A run finishes once every sequence of its budget has reached the model.
- Every buffer has a bound.

They make progress as long as each connection closes or delivers everything, in an order that `ordering` allows. All
state that a connection builds up dies with it, and the next one starts from a `Hello`.
"""

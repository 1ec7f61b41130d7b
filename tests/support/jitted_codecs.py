"""Each is one program to compile, where the plain functions compile every operation apart."""

import jax

from diloco_cli.algorithm import codecs

encode = jax.jit(codecs.encode, static_argnums=0)
decode = jax.jit(lambda codec, packed: codec.decode(packed), static_argnums=0)

_target_: gru.GruConfig
name: gru
vocab_size: 264
width: 64

# Direct preference optimization, for data=preferences. The reference is the model of init.source.
name: dpo
beta: 0.1  # how strongly the model is held to its reference

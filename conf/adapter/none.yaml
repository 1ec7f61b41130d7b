# Train every weight of the model.
name: none

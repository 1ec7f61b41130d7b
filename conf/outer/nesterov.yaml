# SGD with Nesterov momentum, by method.outer_lr and method.outer_momentum.
name: nesterov

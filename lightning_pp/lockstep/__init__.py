"""In lockstep, every stage runs the same Python once, and each operator runs only on the stage that has its inputs.

The stages differ only in a dispatch mode beneath autograd, so all of them build the same graph. That is why backward
passes, gradients of gradients, checkpoints, optimizers and caches need no code of their own here.
"""

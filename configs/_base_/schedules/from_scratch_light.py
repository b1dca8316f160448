# For a small network with batch normalisation, which takes larger steps.
_base_ = "from_scratch.py"

optim_wrapper = dict(optimizer=dict(lr=6e-3))

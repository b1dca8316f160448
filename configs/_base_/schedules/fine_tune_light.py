# For a small decoder, all of whose matrices Muon updates. It takes much larger steps.
_base_ = "fine_tune.py"

optim_wrapper = dict(
    paramwise_cfg=dict(
        custom_keys={
            "neck": dict(lr_mult=6.0),
            "decode_head": dict(lr_mult=6.0),
            # Most of ConvNeXt's depthwise weights are below 0.01, and larger steps erase them.
            ".conv_dw.": dict(lr_mult=0.04),
            "network.stem_0": dict(lr_mult=0.06),
        }
    )
)

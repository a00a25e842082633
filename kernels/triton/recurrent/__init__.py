"""The ops that keep a recurrent state: the causal convolution and the gated delta rule."""

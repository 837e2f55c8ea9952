"""Real-ESRGAN's model of what happens to pictures in the wild (Wang et al. 2021).

`drawing` draws one sample's `Damage`. `single` does it to one image with OpenCV, which is the quickest on a CPU,
and `batched` does the same to a batch with tensor operations. The two differ by rounding.
"""

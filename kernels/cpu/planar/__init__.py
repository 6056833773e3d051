"""Light ops on NCHW arrays, which would spend longer being transposed than being computed.

A stack of planes (C, H, W) is seen as a `View` with C rows of H pixels, each of W channels. Vectors then run along the
image's rows. These arrays are the caller's own, so no load passes their end.
"""

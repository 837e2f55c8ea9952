"""Small forms of spandrel's networks."""

import json

TRANSFORMER = {"embed_dim": 30, "depths": [2], "num_heads": [3]}
#: Each recommended network: a small form, and its published parameters at x4.
NETWORKS = {
    "HAT": (TRANSFORMER, 20_772_507),
    "DRCT": (TRANSFORMER | {"embed_dim": 36, "num_heads": [6]}, 14_139_579),
    "Swin2SR": (TRANSFORMER, 12_239_283),
    "ATD": (TRANSFORMER | {"num_tokens": 8, "reducted_dim": 4}, 20_260_929),
    "DAT": ({"embed_dim": 32, "depth": [2], "num_heads": [2], "split_size": [4, 8]}, 11_212_131),
    "ESRGAN": ({"num_filters": 8, "num_blocks": 1}, 16_697_987),
    "RealPLKSR": ({"dim": 8, "n_blocks": 2, "kernel_size": 5, "dropout": 0.1}, 7_389_680),
    "OmniSR": ({"num_feat": 16, "res_num": 1}, 805_376),
    "SPAN": ({"feature_channels": 4}, 2_236_728),
    "SAFMN": ({"dim": 8, "n_blocks": 2}, 239_520),
    "Compact": ({"num_feat": 8, "num_conv": 2}, 621_424),
}


def keys_for(name):
    arguments = (f"model.arguments.{key}={json.dumps(value)}" for key, value in NETWORKS[name][0].items())
    return [f"model.architecture={name}", *arguments]

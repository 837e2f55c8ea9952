"""From typed words to frozen settings: compose, layer, override, check."""

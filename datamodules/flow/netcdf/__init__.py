"""Series of NetCDF fields, and their winds. `series.py` makes samples of what `frames.py` reads."""

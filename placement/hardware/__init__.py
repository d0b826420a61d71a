"""Hardware and models that are described and not probed, for planning and simulation."""

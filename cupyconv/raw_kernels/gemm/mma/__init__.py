"""The mma.sync main loop, for every card and type. Each pass lists cuts, and `cost` ranks them."""

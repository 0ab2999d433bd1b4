"""The wgmma main loop, for Hopper. Each pass lists cuts, and `cost` ranks them."""

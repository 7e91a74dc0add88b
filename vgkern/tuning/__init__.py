"""`vgkern tune`: verifies and times the attention kernels' candidate configurations on the user's GPU."""

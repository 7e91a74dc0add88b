"""Hard and soft non-maximum suppression of time spans."""

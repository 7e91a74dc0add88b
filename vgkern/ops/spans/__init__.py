"""IoU, GIoU and regression losses of time spans."""

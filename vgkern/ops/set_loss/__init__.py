"""Moment-DETR's matching of predicted spans with targets, and the losses that follow from it."""

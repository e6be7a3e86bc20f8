"""Segmentation masks: where they come from, and which of their values are classes.

files, shapes   masks that are image files, and masks that are drawn from annotations
cells           the mask that a table's cell names
survey          finds the classes from all training masks, with the help of `blending` and `instances`
code            the result of that, which turns masks into class numbers and back
"""

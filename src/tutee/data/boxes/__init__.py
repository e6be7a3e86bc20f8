"""Boxes around objects. `formats` parses each kind of annotation, and `reading` lays it on its picture."""

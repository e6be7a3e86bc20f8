"""The code by which a model card cuts an image into the windows that `predict` uses."""

from tutee.data.windows import OVERLAP, STRETCH, PaddedWindows, Windows


def windows_code(windows: Windows) -> str:
    """Define `windows(image)`. It yields each window, its left and top, and the corners of the part that is its own."""
    overlap = OVERLAP
    span = f"[side if side <= {STRETCH} * own else own for side, own in zip(size, {windows.span})]"
    if isinstance(windows, PaddedWindows):
        overlap = windows.overlap
        height, width = windows.size
        span = str(
            windows.span or f"[round(side * max(size[0] / {height}, size[1] / {width})) for side in {windows.size}]"
        )
    return f"""
def along(side, span):
    count = max(0, int(np.ceil((side - span) / ({1 - overlap!r} * span)))) + 1
    starts = np.linspace(0, max(0, side - span), count).round().astype(int)
    borders = [0, *(starts[:-1] + starts[1:] + span) // 2, side]
    return zip(starts, borders, borders[1:])

def windows(image):
    size = image.shape[:2]
    span = {span}
    image = np.pad(np.atleast_3d(image), [(0, max(0, span[0] - size[0])), (0, max(0, span[1] - size[1])), (0, 0)])
    for top, own_top, own_bottom in along(size[0], span[0]):
        for left, own_left, own_right in along(size[1], span[1]):
            window = image[top : top + span[0], left : left + span[1]]
            yield window, (left, top), (own_left, own_top, own_right, own_bottom)
"""

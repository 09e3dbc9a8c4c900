"""Tensors of images, as one picture for the dashboards."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.logging.media import Picture, copy_array

_CHANNELS = (1, 3, 4)
_GAP = 2  # pixels


def picture_of(images: Any) -> Picture:
    """Several are laid out in a grid. Values outside 0 to 1 are scaled into it, all alike."""
    import PIL.Image

    given = images if isinstance(images, list | tuple) else [images]
    tiles = [tile for each in given for tile in _with_channels_last(copy_array(each))]
    if not tiles:
        raise ValueError("log_images was given no image.")
    buffer = io.BytesIO()
    PIL.Image.fromarray(_grid(_as_bytes(tiles))).save(buffer, format="png")
    return Picture(buffer.getvalue())


def _with_channels_last(array: NDArray[Any]) -> list[NDArray[Any]]:
    if array.size and array.ndim == 2:
        return [array[:, :, None]]
    if array.size and array.ndim == 3 and array.shape[0] in _CHANNELS:
        return [array.transpose(1, 2, 0)]
    if array.size and array.ndim == 3:
        return [array] if array.shape[2] in _CHANNELS else list(array[..., None])
    if array.size and array.ndim == 4 and (array.shape[1] in _CHANNELS or array.shape[3] in _CHANNELS):
        return [tile for each in array for tile in _with_channels_last(each)]
    raise ValueError(
        f"log_images takes [H, W], [C, H, W] or [N, C, H, W], with 1, 3 or 4 channels, not {list(array.shape)}."
    )


def _as_bytes(tiles: list[NDArray[Any]]) -> list[NDArray[np.uint8]]:
    if all(each.dtype == np.uint8 for each in tiles):
        return tiles
    values = [np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in tiles]
    low, high = min(0, *(each.min() for each in values)), max(1, *(each.max() for each in values))
    return [((each - low) / (high - low) * 255).round().astype(np.uint8) for each in values]


def _grid(tiles: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    columns = math.ceil(math.sqrt(len(tiles)))
    height, width = (max(each.shape[axis] for each in tiles) + _GAP for axis in (0, 1))
    grid = np.full((math.ceil(len(tiles) / columns) * height - _GAP, columns * width - _GAP, 3), 128, np.uint8)
    for number, tile in enumerate(tiles):
        top, left = number // columns * height, number % columns * width
        grid[top : top + tile.shape[0], left : left + tile.shape[1]] = tile[:, :, :3]
    return grid


def as_figure(picture: Picture) -> Any:
    """For a dashboard of the user's, whose `add_figure` takes one of matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure()
    figure.figimage(np.array(picture.image()), resize=True)
    return figure

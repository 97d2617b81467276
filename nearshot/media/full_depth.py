"""Compares files at their full bit depth, which `read_image` reduces to opaque 8-bit RGB."""

from pathlib import Path


def have_equal_samples(first_path: Path, second_path: Path) -> bool:
    """Return whether two files have equal samples at their full bit depth, including alpha.

    The result is False for a file that libvips cannot read at that depth.
    """
    import pyvips  # It is slow to import, and few photo collections need it.

    first_content, second_content = first_path.read_bytes(), second_path.read_bytes()
    try:
        first = pyvips.Image.new_from_buffer(first_content, "").autorot()
        second = pyvips.Image.new_from_buffer(second_content, "").autorot()
        first_layout = (first.width, first.height, first.bands, first.format)
        second_layout = (second.width, second.height, second.bands, second.format)
        return first_layout == second_layout and bool((first != second).max() == 0)
    except pyvips.Error:
        return False

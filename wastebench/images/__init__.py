"""Image decoding, resizing and the image sequences that models receive."""

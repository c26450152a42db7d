"""Two folders of images: their reading, their network, and its stored form."""

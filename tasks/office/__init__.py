"""Office-Caltech-10: objects photographed for a shop, with a webcam and with a DSLR."""

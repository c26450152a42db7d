from pmh_tasks.vision.shifts import blur, levels, zoom

from pmh_lightning.nuisance.corruptions import brightness, contrast, gamma, noise, rotation

SHIFTS = {
    **levels(noise, 0.05, 0.1),
    **levels(brightness, 0.7, 1.3),
    **levels(gamma, 0.8, 1.2),
    **levels(contrast, 0.8, 1.2),
    **levels(rotation, 5, 10),
    **levels(zoom, 0.9, 1.1),
    **levels(blur, 3),
}

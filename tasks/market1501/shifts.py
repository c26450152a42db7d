from pmh_tasks.vision.shifts import blur, levels

from pmh_lightning.nuisance.corruptions import brightness, contrast, noise, occlusion

SHIFTS = {
    **levels(noise, 0.05, 0.1),
    **levels(brightness, 0.5, 1.5),
    **levels(contrast, 0.8, 1.2),
    **levels(occlusion, 0.04),  # a fifth of each side
    **levels(blur, 3),
}

description: ImageNet-C's 15 corruptions at 5 severities, as published or generated
cells:
  - id: "{kind}-{severity}"
    attack: corruption
    kind: [gaussian_noise, shot_noise, impulse_noise, defocus_blur, glass_blur, motion_blur, zoom_blur,
      snow, frost, fog, brightness, contrast, elastic_transform, pixelate, jpeg_compression]
    severity: [1, 2, 3, 4, 5]

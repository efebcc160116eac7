description: "Tables 4 and 5 with the settings of the authors' scripts"
# docs/suites.md says what each of these settings does to the figures.
preprocessing: {crop_pct: 0.875, crop_mode: center, interpolation: bicubic}
surrogate_preprocessing: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
transfer_figure: top1
whitebox_figure: top1
note: >-
  The paper's AutoAttack column used torchattacks 3.2.4's composition. This one is the official
  composition; the two differ only on images that APGD-CE leaves.
cells:
  - {id: "fgsm-{eps}", attack: fgsm, eps: [4/255, 8/255, 16/255]}
  # 2/225 is what the scripts say.
  - {id: "pgd{steps}-{eps}", attack: pgd, steps: [5, 7], eps: [4/255, 8/255, 16/255], step_size: 2/225}
  - {id: "cw-{steps}", attack: cw, steps: [10, 20], c: 1, kappa: 0, learning_rate: 0.01}
  - {id: "square-{queries}", attack: square, eps: 16/255, queries: [50, 100, 200, 500], score: cross-entropy}
surrogates: [vit-small, resnet152]
transfer:
  - {id: fgsm, attack: fgsm, eps: 16/255}
  - {id: bim, attack: bim, eps: 16/255, steps: 10, step_size: 2/255}
  - {id: pgd, attack: pgd, eps: 16/255, steps: 10, step_size: 2/225}
  - {id: mi, attack: mi, eps: 16/255, steps: 10, step_size: 2/255, momentum: 0.1}
  - {id: autoattack, attack: autoattack, eps: 16/255}

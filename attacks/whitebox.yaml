description: "FGSM, PGD and CW on the target's own gradients (the paper's Table 5)"
cells:
  - {id: "fgsm-{eps}", attack: fgsm, eps: [4/255, 8/255, 16/255]}
  - {id: "pgd{steps}-{eps}", attack: pgd, steps: [5, 7], eps: [4/255, 8/255, 16/255], step_size: 2/255}
  - {id: "cw-{steps}", attack: cw, steps: [10, 20], c: 1, kappa: 0, learning_rate: 0.01}

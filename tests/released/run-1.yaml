cells:
  - {attack: pgd, eps: 8/255}
  - {attack: "torchattacks:BIM", eps: 8/255, alpha: 2/255, steps: 5}
  - {attack: cw}

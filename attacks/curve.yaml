description: Each image's smallest perturbation, which gives accuracy against the budget
cells:
  - {id: smallest-linf, attack: smallest}
  - {id: smallest-l2, attack: smallest-l2}

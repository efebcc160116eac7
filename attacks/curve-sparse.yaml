description: Each image's smallest perturbation in L1, and its fewest changed values
cells:
  - {id: smallest-l1, attack: smallest-l1}
  - {id: smallest-l0, attack: smallest-l0}

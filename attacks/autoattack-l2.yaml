description: Standard L2 AutoAttack; --eps changes the budget
cells:
  - {id: "autoattack-l2-{eps}", attack: autoattack-l2, eps: 0.5}

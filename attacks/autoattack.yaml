description: Standard L∞ AutoAttack; --eps changes the budget
cells:
  - {id: "autoattack-{eps}", attack: autoattack, eps: 4/255}

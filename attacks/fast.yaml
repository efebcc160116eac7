description: Nearly AutoAttack's verdict, at a fraction of its cost; --eps changes the budget
cells:
  - {id: "fast-{eps}", attack: fast, eps: 4/255}

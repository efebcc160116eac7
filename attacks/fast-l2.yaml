description: The same as fast, in L2; --eps changes the budget
cells:
  - {id: "fast-l2-{eps}", attack: fast, norm: l2, eps: 0.5}

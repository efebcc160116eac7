description: "RayS, which sees only the target's decisions; --eps changes the budget"
cells:
  - {id: "rays-{eps}", attack: rays, eps: 16/255, queries: 10000}

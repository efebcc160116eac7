description: "Square, which sees only the target's outputs (the paper's Table 4b)"
cells:
  - {id: "square-{queries}", attack: square, eps: 16/255, queries: [50, 100, 200, 500]}

description: The figure to publish, with adaptive attacks where gradients mislead; --eps changes the budget
cells:
  - {id: "fast-{eps}", attack: fast, eps: 4/255}

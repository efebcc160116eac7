description: The attacks that every check of the audit needs
cells:
  - {id: "fgsm-{eps}", attack: fgsm, eps: 8/255}
  - {id: "apgd-{eps}", attack: apgd, eps: [2/255, 8/255]}
  - {id: "square-200-{eps}", attack: square, eps: 8/255, queries: 200}
  - {id: unbounded, attack: apgd, eps: 255/255}

description: APGD in L1, at the usual budget for CIFAR-10; --eps changes it
cells:
  - {id: "apgd-l1-{eps}", attack: apgd-l1, eps: 12}

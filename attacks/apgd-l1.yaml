description: APGD and `fast` in L1, at the usual budget for CIFAR-10; --eps changes it
cells:
  - {id: "apgd-l1-{eps}", attack: apgd-l1, eps: 12}
  # APGD alone can leave three times as many images on a robust model.
  - {id: "fast-l1-{eps}", attack: fast-l1, eps: 12}

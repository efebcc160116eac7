description: ATT, DIM and BSR, on each surrogate and on their ensemble
surrogates: [vit-small, resnet152]
ensemble: true
transfer:
  - {id: mi, attack: mi, eps: 16/255}
  - {id: att, attack: att, eps: 16/255}
  - {id: dim, attack: dim, eps: 16/255}
  - {id: bsr, attack: bsr, eps: 16/255}

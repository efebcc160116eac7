description: "Images crafted on a ViT and on a ResNet (the paper's Table 4a)"
surrogates: [vit-small, resnet152]
transfer:
  - {id: fgsm, attack: fgsm, eps: 16/255}
  - {id: bim, attack: bim, eps: 16/255, steps: 10, step_size: 2/255}
  - {id: pgd, attack: pgd, eps: 16/255, steps: 10, step_size: 2/255}
  - {id: mi, attack: mi, eps: 16/255, steps: 10, step_size: 2/255, momentum: 1}
  - {id: autoattack, attack: autoattack, eps: 16/255}

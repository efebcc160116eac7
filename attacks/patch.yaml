description: Patch-Fool, which rewrites the one patch that a ViT attends to most
cells:
  - {id: patch-fool, attack: patch-fool}

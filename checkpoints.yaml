# Models that --target and --surrogate know by name. docs/models.md explains the fields.
# `top1` is the published ImageNet accuracy, in percent.

deit-tiny:
  timm: deit_tiny_patch16_224.fb_in1k
  top1: 72.2
deit-small:
  timm: deit_small_patch16_224.fb_in1k
  top1: 79.8
  about: the paper's baseline architecture
deit-base:
  timm: deit_base_patch16_224.fb_in1k
  top1: 81.8
swin-tiny:
  timm: swin_tiny_patch4_window7_224.ms_in1k

vit-small:
  timm: vit_small_patch16_224.augreg_in21k_ft_in1k
  about: the paper's ViT surrogate
resnet152:
  timm: resnet152.tv_in1k
  about: the paper's CNN surrogate
resnet50:
  timm: resnet50.a1_in1k
resnet18:
  timm: resnet18.a1_in1k

# The Jigsaw-ViT authors' files. Google Drive needs a browser, so these are downloaded by hand.
jigsaw-deit-small:
  arch: deit_small_patch16_224
  link: https://drive.google.com/file/d/1jlIJN7Kr_IdEz3qNXHGThr9e11De0sDy/view
  preprocessing: {crop_pct: 0.875}
  top1: 80.5
jigsaw-deit-base:
  arch: deit_base_patch16_224
  link: https://drive.google.com/file/d/10hwCGL_LnWqokHcOwJWPxZ4q7anAG3ut/view
  preprocessing: {crop_pct: 0.875}
  top1: 82.1
jigsaw-swin-small:
  arch: swin_small_patch4_window7_224
  link: https://drive.google.com/file/d/1wg6RurcFloOKBgFFInfCuUbFE3IqXzSR/view
  preprocessing: {crop_pct: 0.875}
  top1: 83.6
jigsaw-swin-base:
  arch: swin_base_patch4_window7_224
  link: https://drive.google.com/file/d/1trqa7ZIiyDULPq3l_EqWWWV1Q78sObCK/view
  preprocessing: {crop_pct: 0.875}
  top1: 85.0
paper-deit-small:
  arch: deit_small_patch16_224
  link: https://drive.google.com/file/d/1j4LG74t1NzgtSwzhIGiI6Tj--Vb92RTB/view
  preprocessing: {crop_pct: 0.875}
  top1: 78.85
  about: the authors' attack baseline; its file name says 78.85, the paper 79.8

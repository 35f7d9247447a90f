# Whole-image classification. The default.
#
# Logistic regression on frozen backbones, refitted on every image after scoring. A slower candidate
# is skipped if a faster one is already almost perfect, or is as accurate on a sample.
models:
  efficientnet:
    backbone: efficientnet_b0
    classifier: logistic
    refit: true
  dinov2:
    backbone: dinov2_small
    classifier: logistic
    refit: true
    trial:
      against: efficientnet_b0
  combined:
    backbone: dinov2_small+siglip2_base
    classifier: logistic
    refit: true
    trial:
      against: [efficientnet_b0, dinov2_small]

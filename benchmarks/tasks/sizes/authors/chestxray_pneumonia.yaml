# MobileNetV3's stages at the strides of a ResNet's layers 2, 3 and 4.
pmh:
  layers: backbone.network.blocks.[135]

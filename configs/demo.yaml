# The default detector on a tiny backbone from random weights, so nothing is downloaded. For `make demo`.
arch: strata
backbone: test_resnet
pretrained_backbone: false
neck_width: 32
img_size: 96
epochs: 5

# YOLOv2 on a tiny backbone from random weights, so nothing is downloaded. For synthetic shapes.
arch: yolov2
backbone: test_resnet
pretrained_backbone: false
head: light
head_width: 64
grid_stride: 16
img_size: 96
zoom: 1.2
lr: 5.0e-3
epochs: 12

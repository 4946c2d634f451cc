# VOC on a GPU: the paper's head, grid and anchors on an ImageNet ResNet-50.
arch: yolov2
backbone: resnet50.a1_in1k
freeze_until: 4
backbone_lr_scale: 0.2
img_size: 416
multi_scale: 0.25
batch_size: 32
epochs: 40

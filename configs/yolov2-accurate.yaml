# YOLOv2 on a strong pretrained backbone.
arch: yolov2
backbone: convnext_tiny.in12k_ft_in1k
# mAP50 on VOC2007 at equal CPU cost: 77.6, against 72.8 with the whole backbone frozen.
freeze_until: 8
freeze_depthwise: true
head: light
head_width: 384
dilation: 2
grid_stride: 0
img_size: 384
lr: 1.0e-3
backbone_lr_scale: 0.1

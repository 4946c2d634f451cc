# YOLOv2 with a light head on a small pretrained backbone.
arch: yolov2
backbone: mobilenetv3_large_100.ra_in1k
# mAP50 on VOC2007 at equal CPU cost: 62.8; 61.8 with freeze_until 8; 60.6 with grid_stride 32.
# Mosaics, dilation and an img_size of 384 against 320 each changed it by under 0.5.
freeze_until: 16
freeze_depthwise: true
# mAP50 on BCCD in 30 s: 80.8; 70.8 with the paper's head; 80.2 with multi_scale 0.25.
head: light
head_width: 256
# On BCCD this selects 8. Stride 16 gave an mAP50 of 74.8, and 32 gave 61.5 with fitted anchors and 62.8 with the paper's.
grid_stride: 0
img_size: 352
lr: 2.0e-3
backbone_lr_scale: 0.2
weight_decay: 0.2
samples: 100000

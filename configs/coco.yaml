# YOLOv2 for COCO on a GPU: more pixels, a fine grid and mosaics for its small objects.
arch: yolov2
backbone: convnext_tiny.in12k_ft_in1k
freeze_until: 4
backbone_lr_scale: 0.1
head: light
head_width: 512
dilation: 2
grid_stride: 8
img_size: 512
mosaic: 0.5
batch_size: 64
epochs: 24

# The published VOC2012 row: the paper's network with Darknet-19 frozen, on the official split.
arch: yolov2
split: official
img_size: 416
anchors: paper
freeze_backbone: true
opt: tadam
sched: onecycle
lr: 5.0e-4
batch_size: 64
epochs: 40
workers: 16
fixed_threshold: 0.05

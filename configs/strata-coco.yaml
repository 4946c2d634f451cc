# The pretraining of the bundled detector on a CPU, on COCO's images stretched to 256 × 256.
# Its model card gives the flags of each stage.
arch: strata
backbone: mobilenetv3_large_100.ra_in1k
pretrained: false
split: official
# Most photographs are wider than tall, so this input restores their typical aspect ratio.
resize: stretch
img_size: 288
aspect: 1.28
crop_size: 0
finest_stride: 8
start_scale: 1
flip: 0.5
freeze_until: 16
batch_size: 32
lr: 0.006
samples: 30000
val_images: 300

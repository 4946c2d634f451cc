# The default detector on a small backbone. The default recipe without a CUDA GPU. The plan chooses the other options.
arch: strata
# mAP50-95 on pothole in two minutes: 26.4, against 17.9 for MobileNetV4-Small and 21.1 for EfficientNet-B0.
backbone: mobilenetv3_large_100.ra_in1k
samples: 30000

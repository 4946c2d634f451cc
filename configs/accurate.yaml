# The default detector on the largest backbone that the time limit allows. The default recipe on a CUDA GPU.
arch: strata

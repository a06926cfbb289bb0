# @package _global_
# PyCIL and TagFex drop the stem's stride at 224 pixels when the base task is larger than the others.
model: {stem: fine}

# @package _global_
# The first split in the method's paper. protocols.yaml says where that is not 10-10.

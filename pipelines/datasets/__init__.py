"""The datasets. Each lists its images and their classes, without decoding any."""

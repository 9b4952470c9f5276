"""Pretrained encoders, rebuilt from stock Keras layers so that a model of them runs anywhere."""

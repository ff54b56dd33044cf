"""Caffe's file formats: net definitions and weights."""
